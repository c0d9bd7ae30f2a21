package config

import (
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file decides which providers an agent calls.

// ProvidersOf returns the providers that an agent reaches through the gateway. Each API has a standard provider, which
// is named after the API, such as "anthropic", and exists even if it is not declared. The first case that fits applies:
//
//   - An agent with [Agent.Login] set reaches none; see [Sandbox.SubscriptionProvider].
//   - An agent with [Agent.Provider] set reaches that provider.
//   - An agent whose kind speaks one API reaches that API's standard provider.
//   - Any other agent reaches the declared providers whose APIs it speaks. If an API's standard provider is declared,
//     the agent reaches no other provider of that API.
//
// Loading refuses a configuration that leaves an agent with two providers for one API.
func (s *Sandbox) ProvidersOf(a Agent) []Provider {
	if a.Login {
		return nil
	}
	if a.Provider != "" {
		return s.providerNamed(a.Provider)
	}

	apis := apisOf(a)
	if len(apis) == 1 {
		return s.providerNamed(apis[0])
	}

	var found []Provider
	for _, api := range apis {
		speaking := s.providersSpeaking(api)
		isNamedForAPI := func(p Provider) bool { return p.Name == api }
		if slices.ContainsFunc(speaking, isNamedForAPI) {
			speaking = s.providerNamed(api)
		}
		found = append(found, speaking...)
	}
	return found
}

// SubscriptionProvider returns the provider for an agent that logs in to a subscription and has no API key. It copies
// only the prices and hosted_tools of the API's standard provider. It leaves out base_url and the rest, so that a
// configuration cannot change where the login's token is sent.
func (s *Sandbox) SubscriptionProvider(api string) Provider {
	provider := Provider{Name: api}
	for _, declared := range s.providerNamed(api) {
		provider.Prices = declared.Prices
		provider.NoHostedTools = declared.NoHostedTools
	}
	return provider
}

// apisOf returns the APIs that an agent can speak.
func apisOf(a Agent) []string {
	if a.HasOwnCommand() {
		return apiNames
	}
	return agentkind.Named(a.Kind).APIs
}

// providerNamed returns a list with the provider of that name, or an empty list if there is no such provider.
func (s *Sandbox) providerNamed(name string) []Provider {
	for _, provider := range s.Providers {
		if provider.Name == name {
			return []Provider{provider}
		}
	}
	if slices.Contains(apiNames, name) {
		return []Provider{{Name: name}}
	}
	return nil
}

func (s *Sandbox) providersSpeaking(api string) []Provider {
	return slices.DeleteFunc(slices.Clone(s.Providers), func(p Provider) bool { return p.APIName() != api })
}

// providerProblems returns a problem if an agent's provider is unknown, is ambiguous, or has an API that the agent does
// not speak.
func (s *Sandbox) providerProblems(agent Agent) []Problem {
	if agent.Login || agent.Kind == "" { // An empty kind was missing or invalid, and has been reported.
		return nil
	}
	problem := func(setting, summary, detail string) []Problem {
		return []Problem{{Setting: "agent." + agent.Name + "." + setting, Summary: summary, Detail: detail}}
	}
	// choices are the names of the providers that the agent could call, to suggest in a message.
	choices := slices.Clone(apisOf(agent))
	for _, provider := range s.Providers {
		if slices.Contains(apisOf(agent), provider.APIName()) {
			choices = append(choices, provider.Name)
		}
	}
	choices = slices.Compact(slices.Sorted(slices.Values(choices)))

	providers := s.ProvidersOf(agent)
	usedAPIs := map[string]bool{}
	for _, provider := range providers {
		usedAPIs[provider.APIName()] = true
	}
	twoShareAnAPI := len(usedAPIs) < len(providers)
	// A built-in kind of agent needs exactly one provider. An agent with its own command may have any number.
	lacksSingleProvider := !agent.HasOwnCommand() && len(providers) != 1

	switch {
	case agent.Provider != "" && len(providers) == 0:
		return problem("provider", "Unknown provider", hint.Suggest(agent.Provider, choices))
	case twoShareAnAPI || lacksSingleProvider:
		return problem("kind", "Which provider should the agent call?",
			"Set provider in the agent block, to "+hint.OneOf(choices)+".")
	case len(providers) == 1 && !slices.Contains(apisOf(agent), providers[0].APIName()):
		return problem("provider", "The agent does not speak that API",
			fmt.Sprintf("Name a provider whose api is %s.", hint.OneOf(apisOf(agent))))
	}
	return nil
}
