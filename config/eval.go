package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// An evaluator computes the values of expressions. An expression that fails is reported once and gets the unknown value
// [cty.DynamicVal], so that it causes no further errors in the expressions that depend on it.
type evaluator struct {
	*report
	costLimit costLimit
	functions map[string]function.Function
	vars      map[string]cty.Value
	locals    map[string]*hclsyntax.Attribute
	resolving []string // the locals being evaluated, outermost first
	// evaluated caches results. An expression may be evaluated only once, because [costLimit.meter] rewrites its syntax
	// tree.
	evaluated map[hclsyntax.Expression]cty.Value
}

func newEvaluator(r *report) *evaluator {
	e := &evaluator{
		report:    r,
		costLimit: costLimit{remaining: maxCost},
		vars:      map[string]cty.Value{},
		locals:    map[string]*hclsyntax.Attribute{},
		evaluated: map[hclsyntax.Expression]cty.Value{},
	}
	e.functions = functions(&e.costLimit)
	return e
}

// evaluate returns the value of expr, which it computes on the first call only.
func (e *evaluator) evaluate(expr hclsyntax.Expression) cty.Value {
	if _, done := e.evaluated[expr]; !done {
		e.evaluated[expr] = e.compute(expr)
	}
	return e.evaluated[expr]
}

// compute evaluates expr in a scope that holds only the names that expr uses. It resolves each name on demand, so the
// locals are evaluated in dependency order.
func (e *evaluator) compute(expr hclsyntax.Expression) cty.Value {
	scope := map[string]map[string]cty.Value{"var": {}, "local": {}}
	allResolved := true
	for _, reference := range expr.Variables() {
		name := referencedName(reference)
		value, ok := e.resolve(reference, name)
		if !ok {
			// To suggest a similar name, resolve may have searched every declared name. Count that against the cost limit.
			e.costLimit.spend(valueCost * (len(e.vars) + len(e.locals)))
			allResolved = false
			continue
		}
		scope[reference.RootName()][name] = value
	}
	if !allResolved {
		return cty.DynamicVal
	}

	value, diags := e.costLimit.meter(expr).Value(&hcl.EvalContext{
		Variables: map[string]cty.Value{"var": cty.ObjectVal(scope["var"]), "local": cty.ObjectVal(scope["local"])},
		Functions: e.functions,
	})
	if len(diags) > 0 {
		e.addAll(diags)
		return cty.DynamicVal
	}
	return value
}

// referencedName returns the NAME of a reference such as var.NAME, or "" if the reference has another form.
func referencedName(reference hcl.Traversal) string {
	if len(reference) < 2 {
		return ""
	}
	if step, ok := reference[1].(hcl.TraverseAttr); ok {
		return step.Name
	}
	return ""
}

// resolve returns the value of the variable or local that a reference names. If it cannot, it reports why.
func (e *evaluator) resolve(reference hcl.Traversal, name string) (cty.Value, bool) {
	root := reference.RootName()
	at := reference.SourceRange()
	if (root != "var" && root != "local") || name == "" {
		e.add(at, fmt.Sprintf("Unknown name %q", root),
			`Put text in quotes, or refer to var.NAME or local.NAME. In a string, "$${" stands for a literal "${".`)
		return cty.NilVal, false
	}
	if root == "local" {
		return e.resolveLocal(name, at)
	}

	value, ok := e.vars[name]
	if !ok {
		e.add(at, fmt.Sprintf("Unknown variable %q", name), suggestName(name, slices.Sorted(maps.Keys(e.vars)), "variable"))
	}
	return value, ok
}

// resolveLocal returns the value of a local. If it cannot, it reports why at the given range.
func (e *evaluator) resolveLocal(name string, at hcl.Range) (cty.Value, bool) {
	switch {
	case e.locals[name] == nil:
		e.add(at, fmt.Sprintf("Unknown local %q", name), suggestName(name, slices.Sorted(maps.Keys(e.locals)), "locals"))
	case slices.Contains(e.resolving, name):
		cycle := slices.Concat(e.resolving[slices.Index(e.resolving, name):], []string{name})
		e.add(at, "Locals refer to each other", fmt.Sprintf("Break the cycle: %s.", strings.Join(cycle, " -> ")))
	case len(e.resolving) > maxChain:
		e.add(at, "Nested too deeply",
			fmt.Sprintf("A local depends on a chain of at most %d others. Shorten this one.", maxChain))
	default:
		return e.evaluateLocal(name), true
	}
	return cty.NilVal, false
}

// suggestName returns the detail for an unknown name: a similar declared name, or the kind of block to declare it in.
func suggestName(name string, declared []string, kind string) string {
	if best := hint.Closest(name, declared); best != "" {
		return fmt.Sprintf("Did you mean %q?", best)
	}
	return fmt.Sprintf("Declare it in a %s block.", kind)
}

// evaluateLocal evaluates a declared local. It keeps the name in e.resolving meanwhile, so that a cycle is detected.
func (e *evaluator) evaluateLocal(name string) cty.Value {
	e.resolving = append(e.resolving, name)
	defer func() { e.resolving = e.resolving[:len(e.resolving)-1] }()
	return e.evaluate(e.locals[name].Expr)
}

// declareLocals collects the locals of all the blocks, and evaluates each so that unused locals are checked too. The
// blocks of vivarium.local.hcl come last, so that file wins if vivarium.hcl declares the same local.
func (e *evaluator) declareLocals(blocks []*hclsyntax.Block) {
	for _, b := range blocks {
		for name, attr := range b.Body.Attributes {
			earlier := e.locals[name]
			if earlier != nil && earlier.NameRange.Filename == attr.NameRange.Filename {
				e.add(attr.NameRange, fmt.Sprintf("Duplicate local %q", name),
					fmt.Sprintf("There is one on line %d already. Rename one.", earlier.NameRange.Start.Line))
			}
			e.locals[name] = attr
		}
		for _, nested := range b.Body.Blocks {
			e.add(nested.TypeRange, "Block among locals", fmt.Sprintf(`Write it with "=": %s = { ... }`, nested.Type))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(e.locals)) {
		e.evaluateLocal(name)
	}
}
