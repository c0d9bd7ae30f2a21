package approval

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func to(name string, port uint16) netrule.Destination {
	return netrule.Destination{Name: name, Port: port}
}

func always() bool { return true }

func TestWaitEndsWithADecisionOrATimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := NewQueue(func(Request) {})
		var decided atomic.Bool
		outcomes := make(chan Outcome, 3)
		undecided := func() bool { return !decided.Load() }
		go func() { outcomes <- q.Wait(t.Context(), to("a.test", 443), time.Minute, undecided) }()
		go func() { outcomes <- q.Wait(t.Context(), to("a.test", 80), time.Minute, undecided) }()
		go func() { outcomes <- q.Wait(t.Context(), to("b.test", 22), time.Minute, always) }()
		synctest.Wait()
		testenv.Equal(t, fmt.Sprint(len(q.Pending())), "2")

		decided.Store(true)
		q.PolicyChanged()
		testenv.Equal(t, fmt.Sprint(<-outcomes, <-outcomes), fmt.Sprint(Decided, Decided))
		testenv.Equal(t, q.Pending()[0].Rule, "b.test:22")
		testenv.Equal(t, fmt.Sprint(<-outcomes), fmt.Sprint(TimedOut))
		testenv.Equal(t, fmt.Sprint(len(q.Pending())), "0")
	})
}

func TestAGuestCannotFloodTheUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var notices, asked atomic.Int64
		q := NewQueue(func(Request) { notices.Add(1) })
		// For a minute, the guest asks for 100 new names every two seconds.
		for round := range 30 {
			for i := range 100 {
				go func() {
					if q.Wait(t.Context(), to(fmt.Sprintf("%d-%d.test", round, i), 443), time.Second, always) != TooMany {
						asked.Add(1)
					}
				}()
			}
			synctest.Wait()
			if pending := len(q.Pending()); pending > maxPending {
				t.Fatalf("%d requests are pending", pending)
			}
			time.Sleep(2 * time.Second)
		}
		testenv.Equal(t, fmt.Sprint(asked.Load(), notices.Load()), "23 4")
	})
}

func TestANameCannotBeDisguised(t *testing.T) {
	for host, want := range map[string]string{
		"example.com":             "",
		"github.com.evil.co.uk":   "part of evil.co.uk",
		"github.com.me.github.io": "part of me.github.io",
		"xn--gthub-n4a.com":       "an international name, which may imitate another name",
	} {
		testenv.Equal(t, Request{Host: host, Site: siteOf(host)}.Caution(), want)
	}
}

type fakeMachine struct {
	host    string
	allowed chan string
}

func (m fakeMachine) Pending(context.Context) []Request { return []Request{{Host: m.host}} }

func (m fakeMachine) Allow(_ context.Context, entry string) error {
	m.allowed <- m.host + " allows " + entry
	return nil
}

func (fakeMachine) Deny(context.Context, string) error {
	return hint.Wrap(errors.New("no"), "ask nicely")
}

func TestAClientReachesEveryMachine(t *testing.T) {
	client := Client{Dir: t.TempDir() + "/" + strings.Repeat("long", 40)}
	testenv.ErrorIs(t, client.Allow("a.test"), ErrNoMachine)

	allowed := make(chan string, 2)
	stopFirst, err := Listen(client.Dir, fakeMachine{"first", allowed})
	testenv.Must(t, err)
	stopSecond, err := Listen(client.Dir, fakeMachine{"second", allowed})
	testenv.Must(t, err)
	pending, err := client.Pending()
	testenv.Must(t, err)
	testenv.Equal(t, fmt.Sprint(len(pending)), "2")
	testenv.Must(t, client.Allow("a.test"))
	testenv.Contains(t, <-allowed+<-allowed, "first allows a.test", "second allows a.test")
	testenv.Equal(t, hint.Of(client.Deny("a.test")), "ask nicely")

	stopFirst()
	stopSecond()
	left, _ := os.ReadDir(client.Dir)
	testenv.Equal(t, fmt.Sprint(len(left)), "0")
}

func TestTheSocketOfAKilledMachineIsIgnoredAndThenRemoved(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: "stale.sock"})
	testenv.Must(t, err)
	listener.SetUnlinkOnClose(false)
	testenv.Must(t, listener.Close())
	testenv.ErrorIs(t, Client{Dir: dir}.Allow("a.test"), ErrNoMachine)

	testenv.Must(t, os.Chtimes("stale.sock", time.Time{}, time.Now().Add(-time.Hour)))
	stop, err := Listen(dir, fakeMachine{})
	testenv.Must(t, err)
	stop()
	left, _ := os.ReadDir(dir)
	testenv.Equal(t, fmt.Sprint(len(left)), "0")
}
