package config

import (
	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
)

// A budget bounds the work of evaluation, since a few lines of HCL can ask for
// more memory than any machine has. Every value that an expression passes on is
// charged by its size, so the same file fails the same way on every machine.
type budget struct {
	left int
	at   hcl.Range // the expression being charged
}

const (
	fullBudget = 16 << 20
	valueCost  = 64 // for any value; a string costs its bytes too
)

// overspent is the panic that ends evaluation. An error would not: HCL carries
// on with the other elements of a loop.
type overspent struct{}

func (b *budget) spend(cost int) {
	if b.left -= min(cost, fullBudget+1); b.left < 0 {
		panic(overspent{})
	}
}

// charge spends the size of v.
func (b *budget) charge(v cty.Value, depth int) {
	const numberBits = 2048 // beyond this, printing or dividing a number is slow
	b.spend(valueCost)
	switch ty := v.Type(); {
	case depth > maxDepth:
		b.spend(fullBudget)
	case v.IsNull() || !v.IsKnown():
	case ty == cty.String:
		b.spend(len(v.AsString()))
	case ty == cty.Number:
		if exponent := v.AsBigFloat().MantExp(nil); exponent > numberBits || exponent < -numberBits {
			b.spend(fullBudget)
		}
	case v.CanIterateElements():
		for it := v.ElementIterator(); it.Next(); {
			key, element := it.Element()
			if ty.IsMapType() || ty.IsObjectType() {
				b.spend(len(key.AsString()))
			}
			b.charge(element, depth+1)
		}
	}
}

// withinBudget runs decode, and reports the expression at which it overspent.
func (e *evaluator) withinBudget(decode func()) {
	defer func() {
		if cause := recover(); cause != nil && cause != (overspent{}) {
			panic(cause)
		}
		if e.budget.left < 0 {
			e.found = append(e.found, e.place(e.budget.at).diagnostic("Expression too costly",
				"Its values grow too large or too deep. Use smaller ranges, strings and numbers, or fewer nested loops."))
		}
	}()
	decode()
}

// A metered expression charges for its value each time it is evaluated.
type metered struct {
	hclsyntax.Expression
	budget *budget
	// operandOf is the type that an operator will convert the value to, if any.
	operandOf cty.Type
}

func (m metered) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	m.budget.spend(0) // try() may have caught the first panic
	m.budget.at = m.Range()
	v, diags := m.Expression.Value(ctx)
	m.budget.spend(len(diags) * valueCost)
	m.budget.at = m.Range()
	m.budget.charge(v, 0)
	if m.operandOf == cty.Number && v.Type() == cty.String && v.IsKnown() && !v.IsNull() {
		if number, err := cty.ParseNumberVal(v.AsString()); err == nil {
			m.budget.charge(number, 0)
		}
	}
	return v, diags
}

// UnwrapExpression lets HCL's static analysis see through the meter.
func (m metered) UnwrapExpression() hcl.Expression { return m.Expression }

func unwrap(expr hclsyntax.Expression) hclsyntax.Expression {
	if m, ok := expr.(metered); ok {
		return m.Expression
	}
	return expr
}

// meter returns expr with a meter on it, and rewrites its tree so that there is
// one on each part that a larger value is built from.
func (b *budget) meter(expr hclsyntax.Expression) hclsyntax.Expression {
	wrap := func(as cty.Type, parts ...*hclsyntax.Expression) {
		for _, part := range parts {
			if *part != nil {
				*part = metered{unwrap(*part), b, as}
			}
		}
	}
	wrapAll := func(parts []hclsyntax.Expression) {
		for i := range parts {
			wrap(cty.NilType, &parts[i])
		}
	}
	var nodes []hclsyntax.Node // gathered first: a meter hides its node from the walk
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
			wrap(n.Op.Impl.Params()[0].Type, &n.LHS, &n.RHS)
		}
	}
	wrap(cty.NilType, &expr)
	return expr
}
