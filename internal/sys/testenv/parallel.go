package testenv

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
)

// SealEach is like [Seal], but runs each top-level test in a process of its own, with at most jobs processes at a time.
// A test that looks for leftover processes or ports then sees only its own.
//
// The tests whose names match slow start first, so that none of them is left running alone at the end.
// The output of failed tests comes last, where a reader of a long log looks first.
// The flags -test.run and -test.skip select whole top-level tests.
func SealEach(jobs int, slow *regexp.Regexp) {
	if Sealed() { // This is the process of one test.
		Seal()
		return
	}
	var slowTests, otherTests []string
	for _, name := range selectedTests() {
		if slow.MatchString(name) {
			slowTests = append(slowTests, name)
		} else {
			otherTests = append(otherTests, name)
		}
	}

	var printing sync.Mutex
	var failedOutput bytes.Buffer
	var tests errgroup.Group
	tests.SetLimit(jobs)
	for _, name := range slices.Concat(slowTests, otherTests) {
		tests.Go(func() error {
			var output bytes.Buffer
			status := runSealed(&output, slices.Concat(os.Args[1:], []string{"-test.run=^" + name + "$"}))
			printing.Lock()
			defer printing.Unlock()
			if status != 0 {
				_, _ = output.WriteTo(&failedOutput)
				return fmt.Errorf("%s exited with status %d", name, status)
			}
			_, _ = output.WriteTo(os.Stdout)
			return nil
		})
	}
	err := tests.Wait()
	_, _ = failedOutput.WriteTo(os.Stdout)
	ExitOnError(err)
	os.Exit(0)
}

// selectedTests returns the names of the top-level tests that this binary's flags select.
func selectedTests() []string {
	pattern := cmp.Or(flag.Lookup("test.run").Value.String(), "^Test")
	var listing bytes.Buffer
	if status := runSealed(&listing, slices.Concat(os.Args[1:], []string{"-test.list=" + pattern})); status != 0 {
		ExitOnError(fmt.Errorf("listing the tests: %s", &listing))
	}
	names := regexp.MustCompile(`(?m)^Test\w+$`).FindAllString(listing.String(), -1)

	if skip := flag.Lookup("test.skip").Value.String(); skip != "" {
		names = slices.DeleteFunc(names, regexp.MustCompile(skip).MatchString)
	}
	if len(names) == 0 {
		ExitOnError(errors.New("the flags select no test"))
	}
	return names
}
