// Package configedit changes a configuration file for the user, and keeps the file's comments.
package configedit

import (
	"bytes"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"
	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// AddAllowed returns text with entry added to the allow list of a sandbox. text is a configuration file that
// config.Format has formatted. AddAllowed creates the sandbox and network blocks if they are missing. If it must also
// create the list, the new list starts with inherited, the entries that another file has supplied until now.
func AddAllowed(text []byte, sandbox, entry string, inherited []string) ([]byte, error) {
	text, err := unfoldBlocks(text, sandbox)
	if err != nil {
		return nil, err
	}
	file, diags := hclwrite.ParseConfig(text, "", hcl.InitialPos)
	if diags.HasErrors() {
		return nil, diags
	}

	sandboxBody := findOrAppend(file.Body(), "sandbox", sandbox)
	network := findOrAppend(sandboxBody, "network")
	list := hclwrite.TokensForTuple(nil)
	entries := append(slices.Clone(inherited), entry)
	if attribute := network.GetAttribute(netrule.AllowSetting); attribute != nil && !isNull(attribute) {
		list = attribute.Expr().BuildTokens(nil)
		entries = []string{entry}
	}
	for _, added := range entries {
		list = appendToList(list, hclwrite.TokensForValue(cty.StringVal(added)))
	}
	network.SetAttributeRaw(netrule.AllowSetting, list)
	return file.Bytes(), nil
}

func isNull(attribute *hclwrite.Attribute) bool {
	return string(bytes.TrimSpace(attribute.Expr().BuildTokens(nil).Bytes())) == "null"
}

// unfoldBlocks makes room for a new setting, because HCL allows only one setting in a block that is written on one
// line. It unfolds the sandbox's network block, or the sandbox block itself if there is no network block.
func unfoldBlocks(text []byte, sandbox string) ([]byte, error) {
	file, diags := hclsyntax.ParseConfig(text, "", hcl.InitialPos)
	if diags.HasErrors() {
		return nil, diags
	}
	for _, outer := range file.Body.(*hclsyntax.Body).Blocks {
		if outer.Type != "sandbox" || !slices.Equal(outer.Labels, []string{sandbox}) {
			continue
		}
		for _, inner := range outer.Body.Blocks {
			if inner.Type == "network" {
				return unfold(text, inner), nil
			}
		}
		return unfold(text, outer), nil
	}
	return text, nil
}

// unfold puts a one-line block's body and closing brace on lines of their own. It leaves any other block unchanged.
func unfold(text []byte, block *hclsyntax.Block) []byte {
	start := block.OpenBraceRange.End
	end := block.CloseBraceRange.Start
	if start.Line != end.Line {
		return text
	}
	body := bytes.TrimSpace(text[start.Byte:end.Byte])
	if len(body) > 0 {
		body = slices.Concat(body, []byte("\n"))
	}
	return slices.Concat(text[:start.Byte], []byte("\n"), body, text[end.Byte:])
}

// findOrAppend returns the body of a nested block, and appends the block if there is none.
func findOrAppend(body *hclwrite.Body, kind string, labels ...string) *hclwrite.Body {
	for _, block := range body.Blocks() {
		if block.Type() == kind && slices.Equal(block.Labels(), labels) {
			return block.Body()
		}
	}
	return body.AppendNewBlock(kind, labels).Body()
}

// appendToList returns an expression for a list with one more element. In a list of several lines, the element gets a
// line of its own. If list is any other expression than a literal [...], the result is a call of concat.
func appendToList(list, element hclwrite.Tokens) hclwrite.Tokens {
	parsed, _ := hclsyntax.ParseExpression(list.Bytes(), "", hcl.InitialPos)
	_, isTuple := parsed.(*hclsyntax.TupleConsExpr)
	isLiteral := isTuple && list[0].Type == hclsyntax.TokenOBrack
	if !isLiteral {
		return hclwrite.TokensForFunctionCall("concat", list, hclwrite.TokensForTuple([]hclwrite.Tokens{element}))
	}

	closing := len(list) - 1 // the index of "]"
	// Find the end of the last element, by stepping back over any comments and line breaks. The "[" stops the loop.
	afterLast := closing
	for list[afterLast-1].Type == hclsyntax.TokenComment || list[afterLast-1].Type == hclsyntax.TokenNewline {
		afterLast--
	}
	comma := func() hclwrite.Tokens { return hclwrite.Tokens{{Type: hclsyntax.TokenComma, Bytes: []byte(",")}} }
	var separator hclwrite.Tokens // a comma after the last element, unless it has one or the list is empty
	if last := list[afterLast-1].Type; last != hclsyntax.TokenComma && last != hclsyntax.TokenOBrack {
		separator = comma()
	}
	isMultiline := bytes.HasSuffix(list[closing-1].Bytes, []byte("\n"))
	if isMultiline {
		element = slices.Concat(element, comma(), hclwrite.Tokens{{Type: hclsyntax.TokenNewline, Bytes: []byte("\n")}})
	}
	return slices.Concat(list[:afterLast], separator, list[afterLast:closing], element, list[closing:])
}
