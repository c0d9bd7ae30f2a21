package cli

import (
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/control/doctor"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

// A doctorOutput collects what doctor finds. Unless the output is JSON, it also prints each line at once, because
// a boot takes time.
type doctorOutput struct {
	result view.Doctor
	json   bool
	// redactor is nil unless the output is a bug report.
	redactor *doctor.Redactor
}

func (o *doctorOutput) isReport() bool { return o.redactor != nil }

func (o *doctorOutput) addFinding(finding doctor.Finding) {
	if o.isReport() {
		finding = o.redactor.Finding(finding)
	}
	o.result.Findings = append(o.result.Findings, finding)
	if o.json {
		return
	}

	fmt.Printf("%-8s %-13s %s\n", finding.Level, finding.Check, indent(termtext.Block(finding.Detail)))
	if finding.Hint != "" {
		fmt.Printf("%22s hint: %s\n", "", termtext.Line(finding.Hint))
	}
}

// addFact adds a line to a bug report. It must not be called for any other output, which has no redactor.
func (o *doctorOutput) addFact(fact doctor.Fact) {
	fact.Value = o.redactor.Text(fact.Value)
	o.result.Facts = append(o.result.Facts, fact)
	if !o.json {
		fmt.Printf("%-22s %s\n", fact.Name, termtext.Line(fact.Value))
	}
}

// progress prints a progress message. In a bug report the message is redacted too, because people paste everything
// that their terminal shows.
func (o *doctorOutput) progress(line string) {
	if o.isReport() {
		line = o.redactor.Text(line)
	}
	progress(line)
}
