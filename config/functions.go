package config

import (
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2/ext/tryfunc"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/function/stdlib"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// functions returns the functions that expressions may call, each of which deducts its cost from limit.
// None of them reads anything from the host.
func functions(limit *costLimit) map[string]function.Function {
	all := map[string]function.Function{
		"abs":             stdlib.AbsoluteFunc,
		"ceil":            stdlib.CeilFunc,
		"chomp":           stdlib.ChompFunc,
		"chunklist":       stdlib.ChunklistFunc,
		"coalesce":        coalesceFunc,
		"coalescelist":    stdlib.CoalesceListFunc,
		"compact":         stdlib.CompactFunc,
		"concat":          stdlib.ConcatFunc,
		"contains":        stdlib.ContainsFunc,
		"csvdecode":       stdlib.CSVDecodeFunc,
		"distinct":        stdlib.DistinctFunc,
		"element":         stdlib.ElementFunc,
		"flatten":         stdlib.FlattenFunc,
		"floor":           stdlib.FloorFunc,
		"format":          stdlib.FormatFunc,
		"formatdate":      stdlib.FormatDateFunc,
		"formatlist":      stdlib.FormatListFunc,
		"indent":          stdlib.IndentFunc,
		"join":            stdlib.JoinFunc,
		"jsondecode":      stdlib.JSONDecodeFunc,
		"jsonencode":      stdlib.JSONEncodeFunc,
		"keys":            stdlib.KeysFunc,
		"length":          lengthFunc,
		"log":             stdlib.LogFunc,
		"lookup":          stdlib.LookupFunc,
		"lower":           stdlib.LowerFunc,
		"max":             stdlib.MaxFunc,
		"merge":           stdlib.MergeFunc,
		"min":             stdlib.MinFunc,
		"parseint":        stdlib.ParseIntFunc,
		"pow":             stdlib.PowFunc,
		"range":           stdlib.RangeFunc,
		"regex":           stdlib.RegexFunc,
		"regexall":        stdlib.RegexAllFunc,
		"regexreplace":    stdlib.RegexReplaceFunc,
		"replace":         stdlib.ReplaceFunc,
		"reverse":         stdlib.ReverseListFunc,
		"setintersection": stdlib.SetIntersectionFunc,
		"setproduct":      stdlib.SetProductFunc,
		"setsubtract":     stdlib.SetSubtractFunc,
		"setunion":        stdlib.SetUnionFunc,
		"signum":          stdlib.SignumFunc,
		"slice":           stdlib.SliceFunc,
		"sort":            stdlib.SortFunc,
		"split":           stdlib.SplitFunc,
		"strrev":          stdlib.ReverseFunc,
		"substr":          stdlib.SubstrFunc,
		"timeadd":         stdlib.TimeAddFunc,
		"title":           stdlib.TitleFunc,
		"tobool":          stdlib.MakeToFunc(cty.Bool),
		"tolist":          stdlib.MakeToFunc(cty.List(cty.DynamicPseudoType)),
		"tomap":           stdlib.MakeToFunc(cty.Map(cty.DynamicPseudoType)),
		"tonumber":        stdlib.MakeToFunc(cty.Number),
		"toset":           stdlib.MakeToFunc(cty.Set(cty.DynamicPseudoType)),
		"tostring":        stdlib.MakeToFunc(cty.String),
		"trim":            stdlib.TrimFunc,
		"trimprefix":      stdlib.TrimPrefixFunc,
		"trimspace":       stdlib.TrimSpaceFunc,
		"trimsuffix":      stdlib.TrimSuffixFunc,
		"upper":           stdlib.UpperFunc,
		"values":          stdlib.ValuesFunc,
		"zipmap":          stdlib.ZipmapFunc,
	}
	for name, f := range all {
		all[name] = withCost(limit, name, f)
	}
	// The functions try() and can() take expressions rather than values. They need no wrapper, because those expressions
	// charge their own cost; see [metered].
	all["try"] = tryfunc.TryFunc
	all["can"] = tryfunc.CanFunc
	return all
}

// lengthFunc is length() as Terraform has it: it also counts a string's characters and an object's attributes.
var lengthFunc = function.New(&function.Spec{
	Params: []function.Parameter{{Name: "value", Type: cty.DynamicPseudoType}},
	Type:   function.StaticReturnType(cty.Number),
	Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
		if args[0].Type() == cty.String {
			return stdlib.Strlen(args[0])
		}
		if args[0].Type().IsObjectType() {
			return cty.NumberIntVal(int64(args[0].LengthInt())), nil
		}
		return stdlib.Length(args[0])
	},
})

// coalesceFunc is coalesce() as Terraform has it: it skips empty strings as well as nulls.
var coalesceFunc = function.New(&function.Spec{
	VarParam: stdlib.CoalesceFunc.VarParam(),
	Type:     stdlib.CoalesceFunc.ReturnTypeForValues,
	Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
		args = slices.Clone(args)
		for i, arg := range args {
			if arg.RawEquals(cty.StringVal("")) {
				args[i] = cty.NullVal(cty.String)
			}
		}
		return stdlib.Coalesce(args...)
	},
})

// withCost wraps f so that the estimated cost of each call is deducted from limit before the call is made.
func withCost(limit *costLimit, name string, f function.Function) function.Function {
	return function.New(&function.Spec{
		Params:   f.Params(),
		VarParam: f.VarParam(),
		Type:     function.StaticReturnType(cty.DynamicPseudoType),
		Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
			before := limit.remaining
			for _, arg := range args {
				limit.charge(arg)
			}
			argsCost := float64(before - limit.remaining)
			limit.spend(int(min(extraCost(name, args, argsCost), maxCost)))
			return f.Call(args)
		},
	})
}

// widthPattern matches the start of a format verb, and captures its width and its precision.
var widthPattern = lazy.Regexp(`%[-+# 0]*(\d*)\.?(\d*)`)

// extraCost returns an upper bound on the cost of a call, if the function's result or running time can be far larger
// than its arguments. For any other function it returns zero. argsCost is the total cost of the arguments. cty has
// already checked the number and the types of args against the function's parameters.
func extraCost(name string, args []cty.Value, argsCost float64) float64 {
	switch name {
	case "format", "formatlist":
		return formatCost(name, args, argsCost)
	case "indent": // indent(spaces, text)
		spaces, _ := args[0].AsBigFloat().Float64()
		lines := float64(1 + strings.Count(args[1].AsString(), "\n"))
		return max(0, spaces) * lines
	case "join": // The separator is repeated for each element, and there are at most argsCost/valueCost elements.
		return lengthOf(args[0]) * argsCost / valueCost
	case "replace": // replace(text, old, new)
		matches := float64(strings.Count(args[0].AsString(), args[1].AsString()))
		return matches * lengthOf(args[2])
	case "regex", "regexall", "regexreplace": // The work grows with the pattern's length times the text's length.
		return argsCost * argsCost / 4
	case "split", "csvdecode", "jsondecode": // Each byte may become a value of its own.
		return argsCost * valueCost
	case "distinct": // Each element is compared with the others.
		return lengthOf(args[0]) * argsCost / 8
	case "setproduct":
		cost := argsCost
		for _, arg := range args {
			cost *= max(1, lengthOf(arg))
		}
		return cost
	}
	return 0
}

// formatCost is extraCost for format and formatlist, whose verbs can pad a short value to any width.
func formatCost(name string, args []cty.Value, argsCost float64) float64 {
	verbsCost := 0.0
	for _, verb := range widthPattern().FindAllStringSubmatch(args[0].AsString(), -1) {
		// Either number may be left out, and the leading "0" then makes it zero.
		width, _ := strconv.ParseFloat("0"+verb[1], 64)
		precision, _ := strconv.ParseFloat("0"+verb[2], 64)
		verbsCost += width + precision + argsCost // A verb may print any argument, as in %[1]v.
	}

	rows := 1.0 // formatlist formats one row for each element of its list arguments.
	for _, arg := range args[1:] {
		if name == "formatlist" && arg.CanIterateElements() {
			rows = max(rows, lengthOf(arg))
		}
	}
	return (verbsCost + argsCost) * rows
}

// lengthOf returns the number of elements in a collection, one more than the number of bytes in a string,
// and 1 for any other value.
func lengthOf(v cty.Value) float64 {
	switch {
	case v.IsNull() || !v.IsKnown():
		return 1
	case v.Type() == cty.String:
		return float64(len(v.AsString()) + 1)
	case v.CanIterateElements():
		return float64(v.LengthInt())
	}
	return 1
}
