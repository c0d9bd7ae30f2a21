package config

import (
	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
)

// A costLimit bounds the work of evaluation, since a few lines of HCL can ask for more memory than any machine has.
// Each value that an expression produces has a cost that depends on its size. Time and memory are not measured, so the
// same file fails the same way on every machine.
type costLimit struct {
	remaining int
	at        hcl.Range // the expression being charged
}

const (
	// maxCost is what the evaluation of one configuration may cost in total.
	maxCost = 16 << 20
	// valueCost is the base cost of any value. A string costs 1 more for each byte.
	valueCost = 64
)

// limitExceeded is the panic value that ends evaluation. Returning an error would not end it, because HCL carries on
// with the other elements of a loop.
type limitExceeded struct{}

// spend deducts cost from the limit, and panics with limitExceeded if the limit is used up.
func (l *costLimit) spend(cost int) {
	l.remaining -= min(cost, maxCost+1) // The cap keeps the subtraction from overflowing.
	if l.remaining < 0 {
		panic(limitExceeded{})
	}
}

// charge deducts the cost of v and of its elements from the limit. A value that is nested too deeply, or a number that
// is too extreme, uses up the whole limit.
func (l *costLimit) charge(v cty.Value) { l.chargeAtDepth(v, 0) }

func (l *costLimit) chargeAtDepth(v cty.Value, depth int) {
	// Printing or dividing a number is slow if its binary exponent is larger than this.
	const maxExponent = 2048

	l.spend(valueCost)
	ty := v.Type()
	switch {
	case depth > maxDepth:
		l.spend(maxCost)
	case v.IsNull() || !v.IsKnown():
		return
	case ty == cty.String:
		l.spend(len(v.AsString()))
	case ty == cty.Number:
		exponent := v.AsBigFloat().MantExp(nil)
		if exponent > maxExponent || exponent < -maxExponent {
			l.spend(maxCost)
		}
	case v.CanIterateElements():
		for it := v.ElementIterator(); it.Next(); {
			key, element := it.Element()
			if ty.IsMapType() || ty.IsObjectType() {
				l.spend(len(key.AsString()))
			}
			l.chargeAtDepth(element, depth+1)
		}
	}
}

// withinCostLimit runs decode. If evaluation exceeds the cost limit, it reports the expression at fault.
func (e *evaluator) withinCostLimit(decode func()) {
	defer func() {
		cause := recover()
		if cause != nil && cause != (limitExceeded{}) {
			panic(cause)
		}
		if e.costLimit.remaining < 0 {
			e.found = append(e.found, e.place(e.costLimit.at).diagnostic("Expression too costly",
				"Its values grow too large or too deep. Use smaller ranges, strings and numbers, or fewer nested loops."))
		}
	}()
	decode()
}

// A metered expression charges for its value each time it is evaluated.
type metered struct {
	hclsyntax.Expression
	costLimit *costLimit
	// convertsTo is the type that an operator will convert the value to, or cty.NilType if the value is not an operand.
	convertsTo cty.Type
}

// Value evaluates the expression, and charges for the result.
func (m metered) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	// HCL's try() can swallow the limitExceeded panic. Spending 0 panics again if the limit is already used up.
	m.costLimit.spend(0)

	m.costLimit.at = m.Range()
	v, diags := m.Expression.Value(ctx)
	m.costLimit.spend(len(diags) * valueCost) // A diagnostic takes memory too.

	m.costLimit.at = m.Range() // The subexpressions have overwritten it with their own ranges.
	m.costLimit.charge(v)

	// A short string such as "1e99999999" becomes a huge number when an operator converts it.
	if m.convertsTo == cty.Number && v.Type() == cty.String && v.IsKnown() && !v.IsNull() {
		number, err := cty.ParseNumberVal(v.AsString())
		if err == nil {
			m.costLimit.charge(number)
		}
	}
	return v, diags
}

// UnwrapExpression gives HCL's static analysis the original expression.
func (m metered) UnwrapExpression() hcl.Expression { return m.Expression }

// unwrap returns the original expression if expr is [metered], and otherwise expr itself.
func unwrap(expr hclsyntax.Expression) hclsyntax.Expression {
	if m, ok := expr.(metered); ok {
		return m.Expression
	}
	return expr
}

// meter returns expr wrapped in a [metered] expression. It also rewrites the syntax tree of expr in place, to wrap each
// subexpression from which a larger value is built, such as the elements of a list and the arguments of a call.
func (l *costLimit) meter(expr hclsyntax.Expression) hclsyntax.Expression {
	wrap := func(convertsTo cty.Type, parts ...*hclsyntax.Expression) {
		for _, part := range parts {
			if *part != nil {
				*part = metered{Expression: unwrap(*part), costLimit: l, convertsTo: convertsTo}
			}
		}
	}
	wrapAll := func(parts []hclsyntax.Expression) {
		for i := range parts {
			wrap(cty.NilType, &parts[i])
		}
	}

	// Collect the nodes before wrapping any, because VisitAll would see only the wrapper and not the node inside.
	var nodes []hclsyntax.Node
	_ = hclsyntax.VisitAll(expr, func(node hclsyntax.Node) hcl.Diagnostics {
		nodes = append(nodes, node)
		return nil
	})

	for _, node := range nodes {
		switch n := node.(type) {
		case *hclsyntax.TemplateExpr:
			if !n.IsStringLiteral() {
				wrapAll(n.Parts)
			}
		case *hclsyntax.TupleConsExpr:
			wrapAll(n.Exprs)
		case *hclsyntax.FunctionCallExpr:
			wrapAll(n.Args)
		case *hclsyntax.ObjectConsExpr:
			for i := range n.Items {
				wrap(cty.NilType, &n.Items[i].KeyExpr, &n.Items[i].ValueExpr)
			}
		case *hclsyntax.ForExpr:
			wrap(cty.NilType, &n.CollExpr, &n.KeyExpr, &n.ValExpr, &n.CondExpr)
		case *hclsyntax.ConditionalExpr:
			wrap(cty.NilType, &n.TrueResult, &n.FalseResult)
		case *hclsyntax.SplatExpr:
			wrap(cty.NilType, &n.Source, &n.Each)
		case *hclsyntax.IndexExpr:
			wrap(cty.NilType, &n.Key)
		case *hclsyntax.BinaryOpExpr:
			operandType := n.Op.Impl.Params()[0].Type // Both operands of an operator have the same type.
			wrap(operandType, &n.LHS, &n.RHS)
		}
	}
	wrap(cty.NilType, &expr)
	return expr
}
