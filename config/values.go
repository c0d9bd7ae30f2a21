package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file has the readers that turn one setting of a block into a Go value. Each reader returns its fallback if the
// setting is left out, null or invalid, and reports an invalid setting. A reader's example parameter is a valid value
// in HCL syntax, which the report shows to the user.

// value evaluates a setting and converts it to the given type. It also returns the setting's expression, so that the
// caller can report a mistake there. It returns false if there is no usable value.
func (b *block) value(name string, want cty.Type, example string) (cty.Value, hclsyntax.Expression, bool) {
	attr := b.attribute(name)
	if attr == nil {
		return cty.NilVal, nil, false
	}

	word := hcl.ExprAsKeyword(attr.Expr)
	isBareWord := word != "" && !slices.Contains([]string{"true", "false", "null"}, word)
	if isBareWord && want == cty.String {
		b.add(attr.Expr.Range(), "Missing quotes", fmt.Sprintf("Text goes in quotes: %s = %q", name, word))
		return cty.NilVal, nil, false
	}
	v := b.evaluate(attr.Expr)
	if v.IsNull() || !v.IsWhollyKnown() { // The cause of an unknown value has already been reported.
		return cty.NilVal, nil, false
	}

	v, err := convert.Convert(v, want)
	if err != nil {
		b.add(attr.Expr.Range(), fmt.Sprintf("Wrong type for %q", name),
			fmt.Sprintf("It does not fit: %s. Write, for example: %s = %s", err, name, example))
		return cty.NilVal, nil, false
	}
	return v, attr.Expr, true
}

// parsed reads a string setting and converts it with parse. If the string is invalid, parse returns a complaint:
// a sentence for the user that says what to write instead.
func parsed[T comparable](b *block, name string, fallback T, example string, parse func(string) (T, string)) T {
	v, expr, ok := b.value(name, cty.String, example)
	if !ok {
		return fallback
	}
	result, complaint := parse(v.AsString())
	if complaint != "" {
		b.add(expr.Range(), "Invalid "+name, complaint)
		return fallback
	}
	return result
}

// noOverride is the override argument of keyword for a setting that only the file can choose.
const noOverride = ""

// keyword reads a setting that must be one of choices, in any letter case. There must be at least one choice. If
// override is not empty, it replaces whatever the file says.
func keyword[T ~string](b *block, name, override string, fallback T, choices ...T) T {
	words := make([]string, len(choices))
	for i, choice := range choices {
		words[i] = string(choice)
	}

	result := fallback
	setResult := func(written string, at hcl.Range, summary string) {
		word := strings.ToLower(strings.TrimSpace(written))
		if slices.Contains(words, word) {
			result = T(word)
		} else {
			b.add(at, summary, hint.Suggest(word, words))
		}
	}

	if v, expr, ok := b.value(name, cty.String, fmt.Sprintf("%q", choices[0])); ok {
		setResult(v.AsString(), expr.Range(), "Unknown "+name)
	}
	if override != "" {
		setResult(override, hcl.Range{}, fmt.Sprintf("Unknown %s %q", name, override))
	}
	return result
}

func (b *block) integer(name string, fallback, minimum, maximum int) int {
	example := fmt.Sprint(max(fallback, minimum)) // The fallback may be 0 for "not set", which is below the minimum.
	v, expr, ok := b.value(name, cty.Number, example)
	if !ok {
		return fallback
	}
	n, _ := v.AsBigFloat().Int64()
	if !v.AsBigFloat().IsInt() || n < int64(minimum) || n > int64(maximum) {
		b.add(expr.Range(), "Invalid "+name, fmt.Sprintf("Use a whole number from %d to %d.", minimum, maximum))
		return fallback
	}
	return int(n)
}

func (b *block) boolean(name string) bool {
	v, _, ok := b.value(name, cty.Bool, "true")
	return ok && v.True()
}

// command reads a setting that is either a shell line or a list of arguments, and returns the arguments to run.
func (b *block) command(name, example string) []string {
	attr := b.attribute(name)
	if attr == nil {
		return nil
	}
	v := b.evaluate(attr.Expr)
	if v.IsNull() || !v.IsWhollyKnown() {
		return nil
	}

	var args []string
	if v.Type() == cty.String {
		args = []string{"sh", "-c", v.AsString()}
	} else {
		if _, _, ok := b.value(name, cty.List(cty.String), example); !ok {
			return nil // The wrong type has been reported, so do not report an empty command too.
		}
		for _, item := range b.items(name, cty.List(cty.String), example) {
			args = append(args, item.value)
		}
	}

	isEmpty := len(args) == 0 || args[0] == "" || slices.Equal(args, []string{"sh", "-c", ""})
	hasNUL := strings.ContainsRune(strings.Join(args, ""), 0)
	if isEmpty || hasNUL {
		b.add(attr.Expr.Range(), "Invalid "+name, fmt.Sprintf("Give a line for the shell, or a list such as %s.", example))
		return nil
	}
	return args
}

func (b *block) size(name string, fallback, minimum, maximum Size) Size {
	example := fmt.Sprintf("%q", cmp.Or(fallback, GiB))
	return parsed(b, name, fallback, example, func(written string) (Size, string) {
		size, complaint := parseSize(written)
		if complaint == "" && (size < minimum || size > maximum) {
			complaint = fmt.Sprintf("Use a size from %s to %s.", minimum, maximum)
		}
		return size, complaint
	})
}

// line reads a string that has no control characters.
func (b *block) line(name, example string) string {
	return parsed(b, name, "", example, func(written string) (string, string) {
		if strings.ContainsFunc(written, func(r rune) bool { return r < ' ' }) {
			return "", "Remove its line breaks and control characters."
		}
		return strings.TrimSpace(written), ""
	})
}

// An item is one string of a list or map.
type item struct {
	key, value string
	at         hcl.Range
}

// items reads a list or a map of strings, and leaves out the null elements.
func (b *block) items(name string, want cty.Type, example string) []item {
	v, expr, ok := b.value(name, want, example)
	if !ok {
		return nil
	}
	byIndex, byKey := itemPositions(expr)

	var found []item
	elements := v.ElementIterator()
	for i := 0; elements.Next(); i++ {
		key, element := elements.Element()
		if element.IsNull() {
			continue
		}

		next := item{value: element.AsString(), at: expr.Range()}
		if want.IsMapType() {
			next.key = key.AsString()
		}
		// Point at the item itself if the expression is a map literal or a list literal.
		keyRange, hasKeyRange := byKey[next.key]
		switch {
		case hasKeyRange:
			next.at = keyRange
		case i < len(byIndex):
			next.at = byIndex[i].Range()
		}
		found = append(found, next)
	}
	return found
}

// itemPositions returns the elements of a list literal, or the ranges of the keys of a map literal, so that a mistake
// can be reported at the item that has it. Both results are empty if expr is not a literal, as in concat(a, b).
func itemPositions(expr hclsyntax.Expression) (byIndex []hclsyntax.Expression, byKey map[string]hcl.Range) {
	byKey = map[string]hcl.Range{}
	switch literal := unwrap(expr).(type) {
	case *hclsyntax.TupleConsExpr:
		byIndex = literal.Exprs
	case *hclsyntax.ObjectConsExpr:
		for _, entry := range literal.Items {
			key, _ := entry.KeyExpr.Value(nil) // With no context, a key that uses a variable is unknown, and is skipped.
			if key.Type() == cty.String && key.IsKnown() && !key.IsNull() {
				byKey[key.AsString()] = entry.KeyExpr.Range()
			}
		}
	}
	return byIndex, byKey
}
