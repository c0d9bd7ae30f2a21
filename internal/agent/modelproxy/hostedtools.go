package modelproxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"iter"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file enforces hosted_tools = false. A hosted tool, such as web search, runs at the provider, and so lets a guest
// reach the network past its allowlist.
//
// Providers keep adding tools, so the filter lists the tools that may stay, and removes all others. It copies whatever
// it keeps byte for byte, because a provider's prompt cache depends on that.

// A toolFilter says where hosted tools can appear in the JSON requests of one provider's API. It spells each JSON key
// as [plainKey] does.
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

// Client tools are the tools that may stay, because the agent runs them itself, in the guest.
var (
	anthropicClientTools = lazy.Regexp(
		`^(custom|(bash|text_editor|memory|computer|computer_toolset|tool_search_tool_(regex|bm25))(_\d+)?)$`)
	openAIClientTools = lazy.Regexp(
		`^(function|custom|namespace|local_shell|apply_patch|computer|computer_use_preview|tool_search)$`)
	googleClientTools = []string{"functiondeclarations", "computeruse"}
)

var toolFilters = map[string]toolFilter{
	config.Anthropic: {
		keepsTool:   func(tool gjson.Result) bool { return allMatch(tool, "type", anthropicClientTools()) },
		droppedKeys: []string{"mcpservers", "container"},
		opaqueKeys:  []string{"input", "inputschema", "inputexamples", "schema"},
		fetches:     func(key string, value gjson.Result) bool { return key == "type" && value.Str == "url" },
	},
	config.OpenAI: {
		keepsTool: func(tool gjson.Result) bool { return allMatch(tool, "type", openAIClientTools()) },
		// A stored prompt can search the web, and so can OpenRouter's plugins.
		droppedKeys: []string{"websearchoptions", "prompt", "plugins"},
		opaqueKeys:  []string{"parameters", "schema", "outputschema", "metadata", "clientmetadata"},
		fetches: func(key string, value gjson.Result) bool {
			if value.IsObject() { // Chat Completions wraps the URL.
				return key == "imageurl" && !allMatch(value, "url", dataURL())
			}
			isURL := (key == "imageurl" || key == "fileurl") && value.Type == gjson.String
			return isURL && !dataURL().MatchString(value.Str)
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

var dataURL = lazy.Regexp(`^data:`)

// searchingModels matches the names of models that search the web without being given a tool.
var searchingModels = lazy.Regexp(`(?i)search|:online`)

var errFetches = errors.New("the request has the provider fetch a URL, and hosted_tools is false")

// plainKey returns a JSON key in lower case and without "_", because Google accepts both "fileUri" and "file_uri".
func plainKey(key gjson.Result) string { return strings.ToLower(strings.ReplaceAll(key.Str, "_", "")) }

// allMatch reports whether an object's value for the wanted key matches a pattern, is null, or is absent. If the key is
// repeated, every value must pass, because parsers differ in which value they take.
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
	case searchingModels().MatchString(path):
		return nil, errors.New("this call searches the web, and hosted_tools is false")
	case len(body) == 0:
		return body, nil
	case len(header.Values("Content-Encoding")) > 0 || !json.Valid(body):
		return nil, errors.New("the request is not plain JSON, and hosted_tools is false")
	}

	request := gjson.ParseBytes(body)
	if !request.IsObject() {
		return nil, errors.New("the request is not a JSON object")
	}
	w := filterWriter{toolFilter: toolFilters[provider]}
	dropped, err := w.droppedMembers(request)
	if err != nil {
		return nil, err
	}
	w.out.Grow(len(body))
	err = w.writeObject(request, dropped, 0)
	return w.out.Bytes(), err
}

// droppedMembers returns the keys to leave out at the top of a request, or an error if the request's model searches.
func (f toolFilter) droppedMembers(request gjson.Result) ([]string, error) {
	var keepsSome, removesSome bool
	for key, value := range request.ForEach {
		switch plainKey(key) {
		case "model", "models":
			for model := range elementsOf(value) {
				if searchingModels().MatchString(model.Str) {
					return nil, errors.New("this model searches the web, and hosted_tools is false")
				}
			}
		case "tools":
			for tool := range elementsOf(value) {
				keeps := f.keepsTool(tool)
				keepsSome = keepsSome || keeps
				removesSome = removesSome || !keeps
			}
		}
	}

	dropped := slices.Clone(f.droppedKeys)
	// "tool_choice" may demand a tool that is being removed, and the provider would reject such a request.
	if removesSome {
		dropped = append(dropped, "toolchoice")
	}
	if removesSome && !keepsSome {
		dropped = append(dropped, "tools")
	}
	return dropped, nil
}

// elementsOf yields the elements of a list. Like Google's API, it treats any other value as a list of one.
func elementsOf(value gjson.Result) iter.Seq[gjson.Result] {
	return func(yield func(gjson.Result) bool) {
		if !value.IsArray() {
			yield(value)
			return
		}
		value.ForEach(func(_, element gjson.Result) bool { return yield(element) })
	}
}

// A filterWriter copies a request without its hosted tools. Tools can be declared at any depth, for example in the
// middle of a conversation. It builds no tree, so it needs no more memory than the size of the request.
type filterWriter struct {
	toolFilter
	out bytes.Buffer
}

// write copies a value that lies depth levels inside the request.
func (w *filterWriter) write(value gjson.Result, depth int) error {
	const maxDepth = 32
	switch {
	case depth > maxDepth:
		return errors.New("the request is nested too deeply to check for hosted tools")
	case value.IsObject():
		return w.writeObject(value, nil, depth)
	case value.IsArray():
		return w.writeList(value, func(gjson.Result) bool { return true }, depth)
	}
	w.out.WriteString(value.Raw)
	return nil
}

func (w *filterWriter) writeList(list gjson.Result, keeps func(gjson.Result) bool, depth int) error {
	w.out.WriteByte('[')
	separator := ""
	for element := range elementsOf(list) {
		if !keeps(element) {
			continue
		}
		w.out.WriteString(separator)
		separator = ","
		if err := w.write(element, depth+1); err != nil {
			return err
		}
	}
	w.out.WriteByte(']')
	return nil
}

func (w *filterWriter) writeObject(object gjson.Result, droppedKeys []string, depth int) error {
	w.out.WriteByte('{')
	separator := ""
	for key, value := range object.ForEach {
		name := plainKey(key)
		if slices.Contains(droppedKeys, name) {
			continue
		}
		w.out.WriteString(separator + key.Raw + ":")
		separator = ","
		if err := w.writeMember(name, value, depth+1); err != nil {
			return err
		}
	}
	w.out.WriteByte('}')
	return nil
}

func (w *filterWriter) writeMember(key string, value gjson.Result, depth int) error {
	switch {
	case slices.Contains(w.opaqueKeys, key):
		w.out.WriteString(value.Raw)
		return nil
	case w.fetches(key, value):
		return errFetches
	case key == "tools" && value.Type != gjson.Null:
		return w.writeList(value, w.keepsTool, depth)
	case key == "definition" && value.IsObject() && !w.keepsTool(value): // A message can define a single tool.
		return errors.New("the conversation adds a hosted tool, and hosted_tools is false")
	}
	return w.write(value, depth)
}
