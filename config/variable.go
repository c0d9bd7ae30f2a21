package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/ext/typeexpr"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
)

// declareVariables gives each declared variable its value, and then checks the variables' validation rules.
func (e *evaluator) declareVariables(blocks []*block, opts Options) {
	given := givenVariables(opts)

	// e.vars is set only after the loop, so that a default cannot refer to a variable.
	values := map[string]cty.Value{}
	for _, b := range blocks {
		values[b.name] = b.variable(given)
	}
	e.vars = values

	for _, b := range blocks {
		for _, rule := range b.repeated("validation") {
			b.validate(rule)
		}
		b.finish()
	}

	for name := range opts.Vars {
		if _, declared := values[name]; !declared {
			e.add(hcl.Range{}, fmt.Sprintf("Value for unknown variable %q", name),
				suggestName(name, slices.Sorted(maps.Keys(values)), "variable"))
		}
	}
}

// givenVariables returns the unparsed values that opts gives to variables. opts.Vars overrides opts.Environ.
func givenVariables(opts Options) map[string]string {
	given := map[string]string{}
	for _, entry := range opts.Environ {
		if assignment, ok := strings.CutPrefix(entry, VarPrefix); ok {
			name, value, _ := strings.Cut(assignment, "=")
			given[name] = value
		}
	}
	maps.Copy(given, opts.Vars)
	return given
}

// variable returns the value of the variable that b declares: the given value if there is one, or else the default.
func (b *block) variable(given map[string]string) cty.Value {
	b.value("description", cty.String, `"what it is for"`) // The description is checked, but not used.
	defaultAttr := b.attribute("default")
	want, optionalDefaults, diags := b.variableType()
	if len(diags) > 0 {
		b.addAll(diags)
		return cty.DynamicVal
	}

	value := cty.DynamicVal
	if defaultAttr != nil {
		value = b.evaluate(defaultAttr.Expr)
	}

	written, isGiven := given[b.name]
	switch {
	case isGiven && want == cty.DynamicPseudoType: // No type is declared, so go by the type of the default.
		value = b.givenValue(written, value.Type())
	case isGiven:
		value = b.givenValue(written, want)
	case defaultAttr == nil:
		b.add(b.at, fmt.Sprintf("No value for variable %q", b.name),
			fmt.Sprintf("Give it a default, pass --var %s=VALUE, or set VIVARIUM_VAR_%[1]s.", b.name))
	}

	if optionalDefaults != nil {
		value = optionalDefaults.Apply(value)
	}
	value, err := convert.Convert(value, want)
	if err != nil {
		b.add(b.at, fmt.Sprintf("Wrong type for variable %q", b.name),
			fmt.Sprintf("Here %s. Give it a value of type %s.", err, typeexpr.TypeString(want)))
		return cty.DynamicVal
	}
	return value
}

// variableType returns the declared type of a variable, and the defaults of the type's optional attributes.
// A variable with no declared type accepts any value.
func (b *block) variableType() (cty.Type, *typeexpr.Defaults, hcl.Diagnostics) {
	attr := b.attribute("type")
	if attr == nil {
		return cty.DynamicPseudoType, nil, nil
	}
	// A type can contain expressions, such as the default "a" in optional(string, "a"). meter rewrites them in place to
	// charge their cost, so its result is not needed.
	b.costLimit.meter(attr.Expr)
	return typeexpr.TypeConstraintWithDefaults(attr.Expr)
}

// givenValue reads a value from the command line or the environment. The text is parsed as HCL if the variable's
// type is a collection, and is otherwise taken as a string.
func (b *block) givenValue(written string, want cty.Type) cty.Value {
	if want.IsPrimitiveType() || want == cty.DynamicPseudoType {
		return cty.StringVal(written)
	}

	// b.parse reads whole files, so make the text a file with one attribute.
	src := b.parse(fmt.Sprintf("<value of var.%s>", b.name), []byte("value = "+written))
	if src == nil {
		return cty.DynamicVal
	}
	return b.evaluate(src.body.Attributes["value"].Expr)
}

// validate checks one validation block of the variable that b declares.
func (b *block) validate(validation *hclsyntax.Block) {
	rule := b.root(validation.Body)
	rule.at = validation.DefRange()
	defer rule.finish()

	rule.require("condition", "var."+b.name+` != ""`)
	rule.require("error_message", `"It cannot be empty."`)
	condition, expr, hasCondition := rule.value("condition", cty.Bool, "true")
	message, _, hasMessage := rule.value("error_message", cty.String, `"..."`)
	if hasCondition && hasMessage && condition.False() {
		b.add(expr.Range(), fmt.Sprintf("Invalid value for variable %q", b.name), message.AsString())
	}
}
