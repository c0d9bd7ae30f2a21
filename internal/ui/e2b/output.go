package e2b

import (
	"encoding/json"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// This file translates the messages of a Jupyter kernel to the code interpreter's protocol.

// An output is one JSON line of the response to a request that runs code.
type output = map[string]any

// resultKeys maps each media type that the SDKs know to its JSON key in an output of type "result".
var resultKeys = map[string]string{
	"text/plain":                            "text",
	"text/html":                             "html",
	"text/markdown":                         "markdown",
	"text/latex":                            "latex",
	"image/svg+xml":                         "svg",
	"image/png":                             "png",
	"image/jpeg":                            "jpeg",
	"application/pdf":                       "pdf",
	"application/json":                      "json",
	"application/javascript":                "javascript",
	"application/vnd.vivarium.columns+json": "data",
	"application/vnd.vivarium.chart+json":   "chart",
}

// translateMessage returns the output for a kernel's message, or nil if the client does not need the message.
func translateMessage(message ondemand.KernelMessage) output {
	var content struct {
		Name, Text     string
		Ename, Evalue  string // an exception's name and value
		Traceback      []string
		Data           map[string]json.RawMessage
		ExecutionCount int `json:"execution_count"`
	}
	if err := json.Unmarshal(message.Content, &content); err != nil {
		return nil
	}

	switch message.Type {
	case "execute_input":
		return output{"type": "number_of_executions", "execution_count": content.ExecutionCount}
	case "stream":
		if content.Name != "stderr" {
			content.Name = "stdout"
		}
		return output{"type": content.Name, "text": content.Text, "timestamp": time.Now().UnixNano()}
	case "error":
		return errorOutput(content.Ename, content.Evalue, strings.Join(content.Traceback, "\n"))
	case "display_data", "execute_result":
		return resultOutput(content.Data, message.Type == "execute_result")
	}
	return nil
}

func errorOutput(name, value, traceback string) output {
	return output{"type": "error", "name": name, "value": value, "traceback": termtext.Plain(traceback)}
}

func resultOutput(data map[string]json.RawMessage, isMain bool) output {
	result := output{"type": "result", "is_main_result": isMain}
	extra := output{}
	for mediaType, value := range data {
		if key := resultKeys[mediaType]; key != "" {
			result[key] = value
		} else {
			extra[mediaType] = value
		}
	}
	if len(extra) > 0 {
		result["extra"] = extra
	}
	var text string // The plain text was copied above with its quotes, so replace it.
	if json.Unmarshal(data["text/plain"], &text) == nil {
		result["text"] = withoutQuotes(text)
	}
	return result
}

// withoutQuotes removes the quotes that a kernel prints around a string value. E2B removes them too.
func withoutQuotes(text string) string {
	if len(text) < 2 {
		return text
	}
	first, last := text[0], text[len(text)-1]
	if first == last && (first == '\'' || first == '"') {
		return text[1 : len(text)-1]
	}
	return text
}
