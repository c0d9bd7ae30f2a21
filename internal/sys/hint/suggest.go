package hint

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/agext/levenshtein"
)

// Closest returns the choice that word is most likely a misspelling of, or "" if no choice is close. It ignores case.
func Closest(word string, choices []string) string {
	const maxWordLength = 200 // The edit distance takes quadratic time.
	if word == "" || len(word) > maxWordLength {
		return ""
	}

	word = strings.ToLower(word)
	maxDistance := min(3, 1+len(word)/4) // A longer word may have more typos, up to three.
	best := ""
	bestDistance := maxDistance + 1
	for _, choice := range choices {
		distance := levenshtein.Distance(word, strings.ToLower(choice), nil)
		if distance < bestDistance {
			best = choice
			bestDistance = distance
		}
	}
	return best
}

// Suggest returns a sentence that names the choice closest to word. If no choice is close, the sentence lists all the
// choices, unless there are too many.
func Suggest(word string, choices []string) string {
	const maxListed = 30

	best := Closest(word, choices)
	switch {
	case best != "":
		return fmt.Sprintf("Did you mean %q?", best)
	case len(choices) == 0:
		return "There are none."
	case len(choices) > maxListed:
		return "Check its spelling."
	}
	return "Use " + OneOf(choices) + "."
}

// OneOf lists choices as `"a", "b" or "c"`.
func OneOf(choices []string) string {
	quoted := make([]string, len(choices))
	for i, choice := range choices {
		quoted[i] = strconv.Quote(choice)
	}
	if len(quoted) < 2 {
		return strings.Join(quoted, "")
	}

	last := len(quoted) - 1
	return strings.Join(quoted[:last], ", ") + " or " + quoted[last]
}
