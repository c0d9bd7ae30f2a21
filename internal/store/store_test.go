package store

import (
	"fmt"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

func TestLogsAreCapped(t *testing.T) {
	slot := Slot{Dir: t.TempDir()}
	log := slot.Log(ConsoleLog)
	for i := range 5000 {
		_, _ = fmt.Fprintf(log, "%01000d\n", i)
	}
	var kept strings.Builder
	testenv.Must(t, slot.ReadLog(t.Context(), ConsoleLog, true, &kept))
	if size := kept.Len(); size < maxLogSize || size > 2*maxLogSize+2002 || !strings.HasSuffix(kept.String(), "4999\n") {
		t.Errorf("%d bytes are kept, ending in %q", size, kept.String()[size-10:])
	}
}
