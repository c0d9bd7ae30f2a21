package config

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2/ext/tryfunc"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/function/stdlib"
)

// functions returns what expressions may call. None of them reads the host.
func functions(b *budget) map[string]function.Function {
	all := map[string]function.Function{
		"abs": stdlib.AbsoluteFunc, "ceil": stdlib.CeilFunc, "chomp": stdlib.ChompFunc, "chunklist": stdlib.ChunklistFunc,
		"coalesce": coalesceFunc, "coalescelist": stdlib.CoalesceListFunc, "compact": stdlib.CompactFunc,
		"concat": stdlib.ConcatFunc, "contains": stdlib.ContainsFunc, "csvdecode": stdlib.CSVDecodeFunc,
		"distinct": stdlib.DistinctFunc, "element": stdlib.ElementFunc, "flatten": stdlib.FlattenFunc,
		"floor": stdlib.FloorFunc, "format": stdlib.FormatFunc, "formatdate": stdlib.FormatDateFunc,
		"formatlist": stdlib.FormatListFunc, "indent": stdlib.IndentFunc, "join": stdlib.JoinFunc,
		"jsondecode": stdlib.JSONDecodeFunc, "jsonencode": stdlib.JSONEncodeFunc, "keys": stdlib.KeysFunc,
		"length": lengthFunc, "log": stdlib.LogFunc, "lookup": stdlib.LookupFunc, "lower": stdlib.LowerFunc,
		"max": stdlib.MaxFunc, "merge": stdlib.MergeFunc, "min": stdlib.MinFunc, "parseint": stdlib.ParseIntFunc,
		"pow": stdlib.PowFunc, "range": stdlib.RangeFunc, "regex": stdlib.RegexFunc, "regexall": stdlib.RegexAllFunc,
		"regexreplace": stdlib.RegexReplaceFunc, "replace": stdlib.ReplaceFunc, "reverse": stdlib.ReverseListFunc,
		"setintersection": stdlib.SetIntersectionFunc, "setproduct": stdlib.SetProductFunc,
		"setsubtract": stdlib.SetSubtractFunc, "setunion": stdlib.SetUnionFunc, "signum": stdlib.SignumFunc,
		"slice": stdlib.SliceFunc, "sort": stdlib.SortFunc, "split": stdlib.SplitFunc, "strrev": stdlib.ReverseFunc,
		"substr": stdlib.SubstrFunc, "timeadd": stdlib.TimeAddFunc, "title": stdlib.TitleFunc,
		"tobool": stdlib.MakeToFunc(cty.Bool), "tolist": stdlib.MakeToFunc(cty.List(cty.DynamicPseudoType)),
		"tomap": stdlib.MakeToFunc(cty.Map(cty.DynamicPseudoType)), "tonumber": stdlib.MakeToFunc(cty.Number),
		"toset": stdlib.MakeToFunc(cty.Set(cty.DynamicPseudoType)), "tostring": stdlib.MakeToFunc(cty.String),
		"trim": stdlib.TrimFunc, "trimprefix": stdlib.TrimPrefixFunc, "trimspace": stdlib.TrimSpaceFunc,
		"trimsuffix": stdlib.TrimSuffixFunc, "upper": stdlib.UpperFunc, "values": stdlib.ValuesFunc, "zipmap": stdlib.ZipmapFunc,
	}
	for name, f := range all {
		all[name] = prepaid(b, name, f)
	}
	all["try"], all["can"] = tryfunc.TryFunc, tryfunc.CanFunc // they take expressions, which carry their own meters
	return all
}

// lengthFunc counts the characters of a string too, as Terraform's does.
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

// coalesceFunc passes over empty strings too, as Terraform's does.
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

// prepaid returns f, charging for a call before it is made.
func prepaid(b *budget, name string, f function.Function) function.Function {
	return function.New(&function.Spec{
		Params:   f.Params(),
		VarParam: f.VarParam(),
		Type:     function.StaticReturnType(cty.DynamicPseudoType),
		Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
			before := b.left
			for _, arg := range args {
				b.charge(arg, 0)
			}
			b.spend(int(min(growth(name, args, float64(before-b.left)), fullBudget)))
			return f.Call(args)
		},
	})
}

var widthPattern = regexp.MustCompile(`%[-+# 0]*(\d*)\.?(\d*)`)

// growth bounds the cost of the functions whose result or running time can be
// far larger than their arguments, which cost size in all.
func growth(name string, args []cty.Value, size float64) float64 {
	count := func(v cty.Value) float64 {
		switch {
		case v.IsNull() || !v.IsKnown():
		case v.Type() == cty.String:
			return float64(len(v.AsString()) + 1)
		case v.CanIterateElements():
			return float64(v.LengthInt())
		}
		return 1
	}
	switch name {
	case "format", "formatlist":
		cost, rows := 0.0, 1.0
		for _, verb := range widthPattern.FindAllStringSubmatch(args[0].AsString(), -1) {
			width, _ := strconv.ParseFloat("0"+verb[1], 64)
			precision, _ := strconv.ParseFloat("0"+verb[2], 64)
			cost += width + precision + size
		}
		for _, arg := range args[1:] {
			if name == "formatlist" && arg.CanIterateElements() {
				rows = max(rows, count(arg))
			}
		}
		return (cost + size) * rows
	case "indent":
		spaces, _ := args[0].AsBigFloat().Float64()
		return max(0, spaces) * float64(1+strings.Count(args[1].AsString(), "\n"))
	case "join":
		return count(args[0]) * size / valueCost
	case "replace":
		return float64(strings.Count(args[0].AsString(), args[1].AsString())) * count(args[2])
	case "regex", "regexall", "regexreplace":
		return size * size / 4
	case "split", "csvdecode", "jsondecode":
		return size * valueCost
	case "distinct":
		return count(args[0]) * size / 8
	case "setproduct":
		for _, arg := range args {
			size *= max(1, count(arg))
		}
		return size
	}
	return 0
}
