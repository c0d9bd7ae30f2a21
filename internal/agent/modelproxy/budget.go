package modelproxy

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/vivarium-sandbox/vivarium/config"
)

// A BudgetError says why a budget allows no more calls.
type BudgetError string

func (e BudgetError) Error() string { return string(e) }

// A cost is an amount in both tokens and dollars, because a budget can limit either unit.
type cost struct {
	tokens int64
	usd    float64
}

func (c cost) plus(other cost) cost {
	return cost{tokens: c.tokens + other.tokens, usd: c.usd + other.usd}
}

// worstCase returns the most that an ordinary call can cost. It relies on nothing that the request says, because the
// guest wrote the request. So it assumes that every byte is a token, and that the model is the provider's most
// expensive.
func worstCase(provider config.Provider, requestBytes int64) cost {
	const maxOutputTokens = 128_000 // This is the limit of the providers' largest models.
	tokens := Tokens{Input: requestBytes, Output: maxOutputTokens}
	worst := cost{tokens: tokens.Total()}

	// A price in the configuration overrides vivarium's built-in list price for the same model.
	isOverridden := func(listed config.Price) bool {
		_, found := provider.PriceOf(listed.Model)
		return found
	}
	listPrices := slices.DeleteFunc(provider.ListPrices(), isOverridden)
	for _, price := range slices.Concat(provider.Prices, listPrices) {
		price.Input = max(price.Input, price.CacheRead, price.CacheWrite) // Input may be billed at any of these rates.
		worst.usd = max(worst.usd, tokens.dollars(price))
	}
	return worst
}

// A budget decides when the calls of one session may start. Each call reserves its worst-case cost before it starts,
// and commits its real cost when it ends, so that concurrent calls cannot all spend the same remainder.
type budget struct {
	limit config.Budget

	mu sync.Mutex
	// spent is the cost of the calls that have ended.
	spent cost
	// running holds the reservations of the calls in progress.
	running map[*reservation]struct{}
	// unpriced is a call that used a model with no price, or nil if there has been no such call. Once unpriced is set, the
	// dollars spent are unknown, so a budget in dollars allows no more calls.
	unpriced *Call
	// callEnded is closed, and replaced, each time a call ends.
	callEnded chan struct{}
}

// A reservation is the part of a budget that one running call may use.
type reservation struct {
	budget *budget
	// reserved and used are guarded by the budget's mutex.
	reserved, used cost
}

func newBudget(limit config.Budget) *budget {
	return &budget{
		limit:     limit,
		running:   map[*reservation]struct{}{},
		callEnded: make(chan struct{}),
	}
}

// reserve reserves amount as soon as any of the budget is neither spent nor reserved, even if less than amount is left.
// That may mean waiting for running calls to end. It returns a [BudgetError] only if waiting cannot help.
func (b *budget) reserve(ctx context.Context, amount cost) (*reservation, error) {
	for {
		r, callEnded, err := b.tryReserve(amount)
		if err != nil {
			return nil, err
		}
		if r != nil {
			return r, nil
		}
		select {
		case <-callEnded:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// tryReserve returns one of three things: a reservation, a channel to wait on before trying again, or an error.
func (b *budget) tryReserve(amount cost) (*reservation, <-chan struct{}, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.checkBudget(b.spent); err != nil {
		return nil, nil, err
	}
	if b.limit.USD > 0 && b.unpriced != nil {
		const format = "the budget is in dollars, and provider %q has no price for the model %q"
		return nil, nil, BudgetError(fmt.Sprintf(format, b.unpriced.Provider, b.unpriced.Model))
	}

	spentOrReserved := b.spent
	for r := range b.running {
		spentOrReserved = spentOrReserved.plus(r.reserved)
	}
	fullyReserved := b.checkBudget(spentOrReserved) != nil
	if fullyReserved {
		return nil, b.callEnded, nil
	}

	r := &reservation{budget: b, reserved: amount}
	b.running[r] = struct{}{}
	return r, nil, nil
}

// checkBudget returns a [BudgetError] if used leaves nothing of the budget.
func (b *budget) checkBudget(used cost) error {
	if b.limit.Tokens > 0 && used.tokens >= b.limit.Tokens {
		return BudgetError(fmt.Sprintf("the budget of %d tokens is spent: %d are used", b.limit.Tokens, used.tokens))
	}
	if b.limit.USD > 0 && used.usd >= b.limit.USD {
		return BudgetError(fmt.Sprintf("the budget of $%g is spent: $%.4f are used", b.limit.USD, used.usd))
	}
	return nil
}

// update records what the call has used so far. The reservation grows if the call has used more than was reserved.
func (r *reservation) update(call Call) {
	r.budget.mu.Lock()
	defer r.budget.mu.Unlock()
	r.used = cost{tokens: call.Total(), usd: call.USD}
	r.reserved.tokens = max(r.reserved.tokens, r.used.tokens)
	r.reserved.usd = max(r.reserved.usd, r.used.usd)
	if !call.Priced && call.Total() > 0 {
		r.budget.unpriced = &call
	}
}

// commit charges the budget for what the call has used, and frees the rest of the reservation for waiting calls.
func (r *reservation) commit() {
	b := r.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.spent = b.spent.plus(r.used)
	delete(b.running, r)

	close(b.callEnded)
	b.callEnded = make(chan struct{})
}
