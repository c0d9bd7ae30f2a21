package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
)

// maxBodySize leaves room for the largest prompt, even if JSON has to escape much of it.
const maxBodySize = 4 * task.MaxPromptSize

// Bind copies a request's values into in, which must point to a struct. A field with the tag "path" or "query" comes
// from the parameter that the tag names, and must be a string, an int or a []string. The other fields come from the
// JSON body of a POST.
func Bind(r *http.Request, in any) error {
	if r.Method == http.MethodPost {
		if err := decodeBody(r, in); err != nil {
			return err
		}
	}

	query := r.URL.Query()
	value := reflect.ValueOf(in).Elem()
	for _, field := range reflect.VisibleFields(value.Type()) {
		target := value.FieldByIndex(field.Index)
		if name := field.Tag.Get("path"); name != "" {
			target.SetString(r.PathValue(name))
		}
		name := field.Tag.Get("query")
		if name == "" || query.Get(name) == "" {
			continue
		}
		if err := setFromQuery(target, query[name]); err != nil {
			return errkind.BadRequest.Mark(fmt.Errorf("the parameter %s %w", name, err))
		}
	}
	return nil
}

// setFromQuery sets a field from a query parameter's values, of which there is at least one. The text of its error
// continues a sentence that starts with the parameter's name.
func setFromQuery(target reflect.Value, values []string) error {
	switch target.Kind() {
	case reflect.Int:
		number, err := strconv.ParseUint(values[0], 10, 31) // 31 bits fit in an int on every platform.
		if err != nil || number == 0 {
			return fmt.Errorf("must be a positive number, and not %q", values[0])
		}
		target.SetInt(int64(number))
	case reflect.Slice: // The parameter may be repeated, and each value may be a comma-separated list.
		target.Set(reflect.ValueOf(strings.Split(strings.Join(values, ","), ",")))
	default:
		target.SetString(values[0])
	}
	return nil
}

// decodeBody reads a request's JSON. An empty body counts as an empty object.
func decodeBody(r *http.Request, in any) error {
	decoder := json.NewDecoder(http.MaxBytesReader(nil, r.Body, maxBodySize))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(in)
	if err == nil || errors.Is(err, io.EOF) {
		return nil
	}
	if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); isTooLarge {
		return codeTooLarge.Mark(fmt.Errorf("the request's body is over %d MiB", maxBodySize>>20))
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && mismatch.Field != "" {
		// Field is a dotted path that includes the names of embedded Go structs, which mean nothing to a client.
		key := mismatch.Field[strings.LastIndexByte(mismatch.Field, '.')+1:]
		err = fmt.Errorf("%q cannot be this %s", key, mismatch.Value)
	}
	return errkind.BadRequest.Mark(fmt.Errorf("the request's JSON is not valid: %w", err))
}
