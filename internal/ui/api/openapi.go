package api

import (
	"context"
	"maps"
	"net/http"
	"net/netip"
	"reflect"
	"slices"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file makes the OpenAPI document from the list of operations and from their Go types.

// An object is a JSON object in the OpenAPI document.
type object = map[string]any

func getOpenAPI(context.Context, *overview.Session, struct{}) (object, error) {
	errorSchema, err := responseSchema(reflect.TypeFor[Error]())
	if err != nil {
		return nil, err
	}
	paths := map[string]object{}
	for _, op := range operations() {
		described, err := describeOperation(op)
		if err != nil {
			return nil, err
		}
		if paths[Prefix+op.path] == nil {
			paths[Prefix+op.path] = object{}
		}
		paths[Prefix+op.path][lowerCaseMethods[op.method]] = described
	}

	return object{
		"openapi": "3.1.0",
		"info": object{
			"title":   "vivarium",
			"version": "1",
			"description": "The API of `vivarium serve`. Later releases may add operations, keys and error codes. " +
				"Transcripts, diffs, file names and host names come from a guest, and may be hostile.",
		},
		"security": []object{{"token": []string{}}},
		"paths":    paths,
		"components": object{
			"securitySchemes": object{"token": object{"type": "http", "scheme": "bearer"}},
			"schemas":         object{"Error": errorSchema},
		},
	}, nil
}

var lowerCaseMethods = map[string]string{http.MethodGet: "get", http.MethodPost: "post"}

func describeOperation(op operation) (object, error) {
	output, err := responseSchema(op.output)
	if err != nil {
		return nil, err
	}
	errorRef := object{"$ref": "#/components/schemas/Error"}
	described := object{
		"operationId": op.id,
		"summary":     op.summary,
		"parameters":  describeParameters(op.input),
		"responses": object{
			"200":     object{"description": "Success.", "content": contentOf(op.contentType, output)},
			"default": object{"description": "An error.", "content": contentOf(jsonType, errorRef)},
		},
	}

	// The fields that come from the path or the query have the tag json:"-", so this schema describes only the body.
	input, err := jsonschema.ForType(op.input, nil)
	if err != nil {
		return nil, err
	}
	if len(input.Properties) > 0 {
		described["requestBody"] = object{"required": len(input.Required) > 0, "content": contentOf(jsonType, input)}
	}
	return described, nil
}

func contentOf(contentType string, schema any) object {
	return object{contentType: object{"schema": schema}}
}

// describeParameters describes the fields that [Bind] takes from the path and from the query.
func describeParameters(input reflect.Type) []object {
	schemas := map[reflect.Kind]object{
		reflect.String: {"type": "string"},
		reflect.Int:    {"type": "integer", "minimum": 1},
		reflect.Slice:  {"type": "array", "items": object{"type": "string"}},
	}
	parameters := []object{}
	for _, field := range reflect.VisibleFields(input) {
		for _, place := range []string{"path", "query"} {
			if name := field.Tag.Get(place); name != "" {
				parameters = append(parameters, object{
					"name":        name,
					"in":          place,
					"required":    place == "path",
					"description": field.Tag.Get("doc"),
					"schema":      schemas[field.Type.Kind()],
				})
			}
		}
	}
	return parameters
}

// responseSchema returns the schema of a response's type. It allows unknown keys, because later releases add keys.
func responseSchema(t reflect.Type) (*jsonschema.Schema, error) {
	schema, err := jsonschema.ForType(t, &jsonschema.ForOptions{TypeSchemas: map[reflect.Type]*jsonschema.Schema{
		reflect.TypeFor[netip.Addr]():   {Type: "string"},
		reflect.TypeFor[task.State]():   enumOf(task.States()),
		reflect.TypeFor[errkind.Kind](): enumOf(slices.Sorted(maps.Keys(statusOf))),
	}})
	if err != nil {
		return nil, err
	}
	// A sandbox's status includes the keys of runner.Status only while the sandbox runs, so those keys are optional.
	runnerStatus, err := jsonschema.For[runner.Status](nil)
	if err != nil {
		return nil, err
	}
	loosen(schema, runnerStatus)
	return schema, nil
}

func enumOf[T ~string](values []T) *jsonschema.Schema {
	schema := &jsonschema.Schema{Type: "string"}
	for _, value := range values {
		schema.Enum = append(schema.Enum, string(value))
	}
	return schema
}

// loosen relaxes every object in schema in two ways:
//
//   - It allows unknown keys.
//   - embedded is the schema of a Go struct. If the object's own Go type embeds that struct, loosen makes the struct's
//     keys optional.
func loosen(schema, embedded *jsonschema.Schema) {
	if schema == nil {
		return
	}
	// A schema with Not set is how package jsonschema represents "additionalProperties": false.
	forbidsUnknownKeys := schema.AdditionalProperties != nil && schema.AdditionalProperties.Not != nil
	if len(schema.Properties) > 0 || forbidsUnknownKeys {
		schema.AdditionalProperties = nil
	}
	// A schema does not record embedding, so an object counts as embedding the struct if it has all the required keys.
	isMissing := func(key string) bool { return schema.Properties[key] == nil }
	hasAllKeys := !slices.ContainsFunc(embedded.Required, isMissing)
	if hasAllKeys {
		schema.Required = slices.DeleteFunc(schema.Required, func(key string) bool { return embedded.Properties[key] != nil })
	}
	loosen(schema.Items, embedded)
	for _, property := range schema.Properties {
		loosen(property, embedded)
	}
}
