package config

import (
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// A block is one block of the configuration while it is being decoded. A decoder, such as decodeNetwork, asks the block
// for each setting by name. There is no separate schema: the block records those names, and [block.finish] reports
// every other name as a mistake. No setting can therefore be accepted and then ignored.
type block struct {
	*evaluator
	name string
	at   hcl.Range
	// layers are the bodies that make up the block: first from vivarium.hcl, and then from the local file,
	// vivarium.local.hcl, whose settings win. A block that is left out of both files has no layers.
	layers []*hclsyntax.Body
	// path is the block's dotted name within its sandbox, with a final dot, such as "share.cache.".
	path string
	// origins records where each setting was written. All the blocks of one sandbox share the same map.
	origins origins

	// attrNames and blockNames are the settings and the nested blocks that the decoder has asked for.
	attrNames, blockNames []string
}

const maxNameLength = 100

var namePattern = lazy.Regexp(`^[A-Za-z0-9][A-Za-z0-9_-]*$`)

// root returns a block that is made of the given bodies and has no parent.
func (e *evaluator) root(layers ...*hclsyntax.Body) *block {
	return &block{evaluator: e, layers: layers, origins: origins{}}
}

// attribute returns a setting from the last layer that has it, or nil. It records where the setting was written.
func (b *block) attribute(name string) *hclsyntax.Attribute {
	b.attrNames = append(b.attrNames, name)
	for _, layer := range slices.Backward(b.layers) {
		if attr := layer.Attributes[name]; attr != nil {
			b.origins[b.path+name] = b.place(attr.Expr.Range())
			return attr
		}
	}
	return nil
}

// isSet reports whether a setting is given, and not null.
func (b *block) isSet(name string) bool {
	attr := b.attribute(name)
	return attr != nil && !b.evaluate(attr.Expr).IsNull()
}

// layerOf returns the index of the last layer that has a setting, or -1.
func (b *block) layerOf(name string) int {
	for i, layer := range slices.Backward(b.layers) {
		if layer.Attributes[name] != nil {
			return i
		}
	}
	return -1
}

// require reports a mistake if a setting is left out or null.
func (b *block) require(name, example string) {
	summary := fmt.Sprintf("Missing %q", name)
	attr := b.attribute(name)
	if attr == nil {
		b.add(b.at, summary, fmt.Sprintf("This block needs a line such as: %s = %s", name, example))
		return
	}
	if b.evaluate(attr.Expr).IsNull() {
		b.add(attr.Expr.Range(), summary, fmt.Sprintf("It cannot be null. Write, for example: %s = %s", name, example))
	}
}

// repeated returns every nested block of a type that takes no name and may appear several times, such as locals.
func (b *block) repeated(kind string) []*hclsyntax.Block {
	return b.nested(kind, 0, fmt.Sprintf("It takes no name: %s { ... }", kind))
}

// single returns the nested block of a type that takes no name and may appear once in each file, such as network. If
// both files leave the block out, the result is an empty block for which isOmitted is true.
func (b *block) single(kind string) *block {
	if merged := b.merge(kind, b.repeated(kind)); len(merged) > 0 {
		return merged[0] // The blocks have no names, so they all merge into one.
	}
	return &block{evaluator: b.evaluator, at: b.at, path: b.path + kind + ".", origins: b.origins}
}

// isOmitted reports whether the block is left out of both files.
func (b *block) isOmitted() bool { return len(b.layers) == 0 }

// labelled returns the nested blocks of a type that takes a name, such as share. They are sorted by name.
func (b *block) labelled(kind string) []*block {
	found := b.nested(kind, 1, fmt.Sprintf(`It takes one name: %s "NAME" { ... }`, kind))
	for _, nested := range found {
		if name := nested.Labels[0]; len(name) > maxNameLength || !namePattern().MatchString(name) {
			b.add(nested.LabelRanges[0], "Invalid name",
				fmt.Sprintf(`Use at most %d of A-Z, a-z, 0-9, "-" and "_", and start with a letter or digit.`, maxNameLength))
		}
	}
	return b.merge(kind, found)
}

// nested returns the nested blocks of one type from every layer. A block with the wrong number of labels is left
// out, and is reported with usage as the detail.
func (b *block) nested(kind string, labels int, usage string) []*hclsyntax.Block {
	b.blockNames = append(b.blockNames, kind)
	var found []*hclsyntax.Block
	for _, layer := range b.layers {
		for _, nested := range layer.Blocks {
			switch {
			case nested.Type != kind:
				continue
			case len(nested.Labels) != labels:
				b.add(nested.DefRange(), fmt.Sprintf("Malformed %s block", kind), usage)
			default:
				found = append(found, nested)
			}
		}
	}
	return found
}

// merge combines the blocks in found that have the same name into one block, in which the local file's body is layered
// over the main file's. It reports a mistake if one file uses a name twice. The result is sorted by name.
func (b *block) merge(kind string, found []*hclsyntax.Block) []*block {
	byName := map[string]*block{}
	for _, nested := range found {
		name := ""
		setting := b.path + kind
		if len(nested.Labels) > 0 {
			name = nested.Labels[0]
			setting += "." + name
		}

		at := nested.DefRange()
		merged := byName[name]
		switch {
		case merged == nil:
			merged = &block{evaluator: b.evaluator, name: name, path: setting + ".", origins: b.origins}
			byName[name] = merged
			b.origins[setting] = b.place(at)
		case merged.at.Filename == at.Filename:
			b.add(at, "Duplicate "+header(nested),
				fmt.Sprintf("There is one on line %d already. Merge the two, or rename one.", merged.at.Start.Line))
			continue
		}
		merged.at = at
		merged.layers = append(merged.layers, nested.Body)
	}

	sorted := make([]*block, 0, len(byName))
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		sorted = append(sorted, byName[name])
	}
	return sorted
}

// finish reports each setting and nested block that the decoder did not ask for.
func (b *block) finish() {
	// Decoders defer finish, so it also runs during the panic that ends a too costly evaluation. The decoder has then not
	// asked for all of its names, and valid names would be reported as unknown.
	if b.costLimit.remaining < 0 {
		return
	}

	known := slices.Compact(slices.Sorted(slices.Values(slices.Concat(b.attrNames, b.blockNames))))
	for _, layer := range b.layers {
		for name, attr := range layer.Attributes {
			switch {
			case slices.Contains(b.attrNames, name):
				continue
			case slices.Contains(b.blockNames, name):
				b.add(attr.NameRange, fmt.Sprintf("%q is a block", name), fmt.Sprintf(`Write it without "=": %s { ... }`, name))
			default:
				b.add(attr.NameRange, fmt.Sprintf("Unknown setting %q", name), hint.Suggest(name, known))
			}
		}

		for _, nested := range layer.Blocks {
			name := nested.Type
			switch {
			case slices.Contains(b.blockNames, name):
				continue
			case slices.Contains(b.attrNames, name):
				b.add(nested.TypeRange, fmt.Sprintf("%q is not a block", name), fmt.Sprintf(`Write it with "=": %s = ...`, name))
			default:
				b.add(nested.TypeRange, fmt.Sprintf("Unknown block %q", name), hint.Suggest(name, known))
			}
		}
	}
}
