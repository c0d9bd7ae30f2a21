package modelproxy

import (
	"encoding/json"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
)

// This file enforces hosted_tools = false. A hosted tool, such as web search, runs at the provider, and so lets a guest
// reach the network past its allowlist.
//
// Providers keep adding tools, so the filter lists the tools that may stay, and removes all others. It copies whatever
// it keeps byte for byte, because a provider's prompt cache depends on that.

// A toolFilter describes the requests of one provider's API. Its keys are in lower case with no "_", because Google
// accepts each key in two spellings.
type toolFilter struct {
	// keepsTool reports whether an element of a list of tools may stay.
	keepsTool func(tool gjson.Result) bool
	// droppedKeys are the keys that bring in hosted tools in some other way than through a list of tools.
	droppedKeys []string
	// opaqueKeys are the keys whose values mean nothing to the provider, such as schemas and the arguments of tool calls.
	opaqueKeys []string
	// fetches reports whether a member of an object makes the provider download a URL.
	fetches func(key string, value gjson.Result) bool
}

var (
	anthropicClientTools = regexp.MustCompile(
		`^(custom|(bash|text_editor|memory|computer|computer_toolset|tool_search_tool_(regex|bm25))(_\d+)?)$`)
	openAIClientTools = regexp.MustCompile(
		`^(function|custom|namespace|local_shell|apply_patch|computer|computer_use_preview|tool_search)$`)
	googleClientTools = []string{"functiondeclarations", "computeruse"}
)

var toolFilters = map[string]toolFilter{
	config.Anthropic: {
		keepsTool:   func(tool gjson.Result) bool { return allMatch(tool, "type", anthropicClientTools) },
		droppedKeys: []string{"mcpservers", "container"},
		opaqueKeys:  []string{"input", "inputschema", "inputexamples", "schema"},
		fetches:     func(key string, value gjson.Result) bool { return key == "type" && value.Str == "url" },
	},
	config.OpenAI: {
		keepsTool:   func(tool gjson.Result) bool { return allMatch(tool, "type", openAIClientTools) },
		droppedKeys: []string{"websearchoptions", "prompt"}, // A stored prompt can have tools.
		opaqueKeys:  []string{"parameters", "schema", "outputschema", "metadata", "clientmetadata"},
		fetches: func(key string, value gjson.Result) bool {
			if value.IsObject() { // Chat Completions wraps the URL.
				return key == "imageurl" && !allMatch(value, "url", dataURL)
			}
			return (key == "imageurl" || key == "fileurl") && value.Type == gjson.String && !dataURL.MatchString(value.Str)
		},
	},
	config.Google: {
		keepsTool: func(tool gjson.Result) bool {
			for key := range tool.ForEach {
				if !slices.Contains(googleClientTools, plainKey(key)) {
					return false
				}
			}
			return true
		},
		droppedKeys: []string{"cachedcontent"}, // Cached content can have tools.
		opaqueKeys:  []string{"args", "response", "functiondeclarations", "responseschema", "responsejsonschema"},
		fetches:     func(key string, _ gjson.Result) bool { return key == "fileuri" },
	},
}

var dataURL = regexp.MustCompile(`^data:`)

// searchingModels matches the names of models that search the web without being given a tool.
var searchingModels = regexp.MustCompile(`(?i)search|:online`)

var errFetches = errors.New("the request has the provider fetch a URL, and hosted_tools is false")

func plainKey(key gjson.Result) string { return strings.ToLower(strings.ReplaceAll(key.Str, "_", "")) }

// allMatch reports whether each value of a key in an object matches a pattern, or is null. A hostile request can repeat
// a key, and parsers differ in which value they take.
func allMatch(object gjson.Result, wanted string, pattern *regexp.Regexp) bool {
	for key, value := range object.ForEach {
		if plainKey(key) == wanted && value.Type != gjson.Null && !pattern.MatchString(value.Str) {
			return false
		}
	}
	return true
}

// removeHostedTools returns a request's body without its hosted tools. It returns an error if the request would reach
// the network even then, or cannot be read.
func removeHostedTools(provider, path string, header http.Header, body []byte) ([]byte, error) {
	switch {
	case searchingModels.MatchString(path):
		return nil, errors.New("this call searches the web, and hosted_tools is false")
	case len(body) == 0:
		return body, nil
	case len(header.Values("Content-Encoding")) > 0 || !json.Valid(body):
		return nil, errors.New("the request is not plain JSON, and hosted_tools is false")
	}

	request := gjson.ParseBytes(body)
	for key, value := range request.ForEach {
		if plainKey(key) == "model" && searchingModels.MatchString(value.Str) {
			return nil, errors.New("this model searches the web, and hosted_tools is false")
		}
	}
	filtered, err := toolFilters[provider].filter(request, 0)
	return []byte(filtered), err
}

// filter returns the JSON text of a value that lies depth levels inside a request. Tools can be declared at any depth,
// for example in the middle of a conversation.
func (f toolFilter) filter(value gjson.Result, depth int) (string, error) {
	const maxDepth = 32
	switch {
	case depth > maxDepth:
		return "", errors.New("the request is nested too deeply to check for hosted tools")
	case value.IsObject():
		return f.filterObject(value, depth)
	case value.IsArray():
		return f.filterList(value.Array(), depth)
	}
	return value.Raw, nil
}

func (f toolFilter) filterList(elements []gjson.Result, depth int) (string, error) {
	var kept []string
	for _, element := range elements {
		text, err := f.filter(element, depth+1)
		if err != nil {
			return "", err
		}
		kept = append(kept, text)
	}
	return "[" + strings.Join(kept, ",") + "]", nil
}

func (f toolFilter) filterObject(object gjson.Result, depth int) (string, error) {
	var members []string
	for key, value := range object.ForEach {
		if f.drops(object, plainKey(key), value, depth) {
			continue
		}
		text, err := f.filterMember(plainKey(key), value, depth+1)
		if err != nil {
			return "", err
		}
		members = append(members, key.Raw+":"+text)
	}
	return "{" + strings.Join(members, ",") + "}", nil
}

// drops reports whether a member of an object is left out altogether.
func (f toolFilter) drops(object gjson.Result, key string, value gjson.Result, depth int) bool {
	if depth > 0 {
		return false
	}
	// A provider rejects a request that insists on a tool which it was not given.
	if key == "toolchoice" {
		return slices.ContainsFunc(object.Get("tools").Array(), func(tool gjson.Result) bool { return !f.keepsTool(tool) })
	}
	if key == "tools" {
		return value.IsArray() && len(value.Array()) > 0 && !slices.ContainsFunc(value.Array(), f.keepsTool)
	}
	return slices.Contains(f.droppedKeys, key)
}

func (f toolFilter) filterMember(key string, value gjson.Result, depth int) (string, error) {
	switch {
	case slices.Contains(f.opaqueKeys, key):
		return value.Raw, nil
	case f.fetches(key, value):
		return "", errFetches
	case key == "tools" && value.Type != gjson.Null: // For a value that is not a list, Array returns a list of one.
		isHosted := func(tool gjson.Result) bool { return !f.keepsTool(tool) }
		return f.filterList(slices.DeleteFunc(value.Array(), isHosted), depth)
	case key == "definition" && value.IsObject() && !f.keepsTool(value):
		return "", errors.New("the conversation adds a hosted tool, and hosted_tools is false")
	}
	return f.filter(value, depth)
}
