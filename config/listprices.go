package config

import (
	"slices"
	"strings"
)

// listPrices holds, for each API, what its vendor charged on 2026-12-31 for a million tokens, at the standard tier and
// for a short context. The figures come from LiteLLM 1.115.1 and Pydantic's genai-prices 0.4.2, which collect them from
// the vendors' price lists.
//
// Every model is named in full, because a pattern such as "claude-opus-*" would give a future model a price that may be
// far too low. The four figures in each row are the US dollars for input, output, cache reads and cache writes.
var listPrices = map[string][]Price{
	Anthropic: slices.Concat(
		priced(0.1, 0.5, 0.01, 0.125, "claude-haiku-5-5"),
		priced(1, 5, 0.1, 1.25, "claude-haiku-4-5"),
		priced(2, 10, 0.1, 2.5, "claude-sonnet-5-5"),
		priced(2, 10, 0.2, 2.5, "claude-sonnet-5"),
		priced(3, 15, 0.3, 3.75, "claude-sonnet-4-5 claude-sonnet-4-6"),
		priced(4, 20, 0.2, 5, "claude-opus-5-5 claude-opus-5-6"),
		priced(5, 25, 0.5, 6.25, "claude-opus-4-5 claude-opus-4-6 claude-opus-4-7 claude-opus-4-8 claude-opus-5"),
		priced(8, 40, 0.2, 10, "claude-fable-5-2"),
		priced(10, 50, 0.25, 12.5, "claude-fable-5-1"),
		priced(10, 50, 1, 12.5, "claude-fable-5"),
	),
	OpenAI: slices.Concat(
		priced(0.1, 0.5, 0.01, 0.125, "gpt-6-luna"),
		priced(0.2, 1.2, 0.02, 0.25, "gpt-5.6-luna"),
		priced(0.2, 1.25, 0.02, 0.2, "gpt-5.4-nano"),
		priced(0.75, 4.5, 0.075, 0.75, "gpt-5.4-mini"),
		priced(1, 5, 0.05, 1.25, "gpt-6.1-terra"),
		priced(1.25, 10, 0.125, 1.25, "gpt-5.1"),
		priced(1.75, 14, 0.175, 1.75, "gpt-5.2 gpt-5.3-codex"),
		priced(2, 10, 0.1, 2.5, "gpt-6.1-sol gpt-6.2-sol"),
		priced(2, 10, 0.2, 2.5, "gpt-6-sol"),
		priced(2, 12, 0.2, 2.5, "gpt-5.6-terra"),
		priced(2.5, 15, 0.25, 2.5, "gpt-5.4"),
		priced(5, 30, 0.5, 5, "gpt-5.5"),
		priced(5, 30, 0.5, 6.25, "gpt-5.6 gpt-5.6-sol"),
		priced(8, 40, 0.4, 10, "gpt-6.2-astra gpt-6.3-astra"),
		priced(10, 50, 1, 12.5, "gpt-6-astra"),
	),
	Google: slices.Concat(
		priced(0.1, 0.4, 0.01, 0.1, "gemini-2.5-flash-lite"),
		priced(0.25, 1.5, 0.025, 0.25, "gemini-3.1-flash-lite"),
		priced(0.3, 2.5, 0.03, 0.3, "gemini-2.5-flash gemini-3.5-flash-lite"),
		priced(0.5, 3, 0.05, 0.5, "gemini-3-flash-preview"),
		priced(0.75, 3.75, 0.075, 0.75, "gemini-3.6-flash gemini-3.7-flash gemini-3.8-flash"),
		priced(1.25, 10, 0.125, 1.25, "gemini-2.5-pro"),
		priced(1.5, 7.5, 0.075, 1.5, "gemini-4-hydrogen"),
		priced(1.5, 9, 0.15, 1.5, "gemini-3.5-flash"),
		priced(2, 12, 0.2, 2, "gemini-3.1-pro-preview gemini-3.1-pro-preview-customtools"),
		priced(3, 15, 0.15, 3, "gemini-4-neon"),
		priced(4, 20, 0.2, 4, "gemini-4-carbon"),
	),
}

// priced returns the same price for each name in the space-separated list models, and for the dated snapshots of those
// models, such as NAME-20251101.
func priced(input, output, cacheRead, cacheWrite float64, models string) []Price {
	var prices []Price
	for model := range strings.FieldsSeq(models) {
		for _, pattern := range []string{model, model + "-20*"} {
			price := Price{Model: pattern, Input: input, Output: output, CacheRead: cacheRead, CacheWrite: cacheWrite}
			prices = append(prices, price)
		}
	}
	return prices
}

// ListPrices returns vivarium's built-in prices for the provider's API. They apply to a model that has no price in
// [Provider.Prices].
func (p Provider) ListPrices() []Price { return slices.Clone(listPrices[p.APIName()]) }

// ListPriceOf returns a model's price in [Provider.ListPrices].
func (p Provider) ListPriceOf(model string) (price Price, found bool) {
	return Provider{Prices: listPrices[p.APIName()]}.PriceOf(model)
}
