package audit

import (
	"fmt"
	"os"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

func TestAFloodOrACrashHidesNoOtherEvent(t *testing.T) {
	path := t.TempDir() + "/audit"
	testenv.Must(t, os.WriteFile(path, []byte(`{"version":1,"time":"2026-01-02T03:04:05Z","kind":"held","action":"stored"}`+"\n"+`{"version":1,"ti`), 0o600))
	l := Open(path)
	l.Add(Event{Action: "after the crash", Subject: "\n" + `{"version":1,"action":"forged"}`})
	const flood = 3000
	for range flood {
		l.AddLimited("a", Event{Action: "flood"})
	}
	l.AddLimited("b", Event{Action: "flood", Task: "b"})
	l.Flush()
	seen, omitted := map[string]int{}, 0
	_, err := Read(path, 0, func(e Event) error {
		var n int
		if _, err := fmt.Sscan(e.Detail, &n); err != nil {
			seen[e.Action+e.Task]++
		}
		omitted += n
		return nil
	})
	testenv.Must(t, err)
	if omitted == 0 {
		t.Error("the flood was not limited")
	}
	testenv.Equal(t, fmt.Sprint(seen), fmt.Sprintf("map[after the crash:1 flood:%d floodb:1 stored:1]", flood-omitted))
}
