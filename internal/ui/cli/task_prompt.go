package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// newTaskOptions holds the flags of the commands that create a task.
type newTaskOptions struct {
	// agents holds the value of each --agent.
	agents   repeatedFlag
	verify   []string
	branch   string
	priority int
	prompt   textSource
}

// A repeatedFlag is a string flag that keeps every value that it is given.
type repeatedFlag []string

func (f *repeatedFlag) Type() string   { return "string" }
func (f *repeatedFlag) String() string { return strings.Join(*f, ",") }

func (f *repeatedFlag) Set(value string) error {
	*f = append(*f, value)
	return nil
}

// addFlags adds the flags that `task add` and `task run` share.
func (o *newTaskOptions) addFlags(flags *pflag.FlagSet) {
	flags.VarP(&o.agents, "agent", "a", "give the task to the agent called `NAME`")
	flags.StringVar(&o.branch, "branch", "", "put the work on the new branch `NAME` instead of vivarium/ID")
	flags.Func("verify", "check the work with the shell line `COMMAND`, in place of the verify block's", o.setVerify)
	o.prompt.addFlag(flags, "prompt")
}

// spec reads the prompt, and returns the description of the new task.
func (o *newTaskOptions) spec(args []string) (task.Spec, error) {
	prompt, err := o.prompt.read(args)
	if err != nil {
		return task.Spec{}, err
	}
	return o.specFor(prompt), nil
}

func (o *newTaskOptions) specFor(prompt string) task.Spec {
	spec := task.Spec{Branch: o.branch, Priority: o.priority, Prompt: prompt, Verify: o.verify}
	if len(o.agents) > 0 {
		spec.Agent = o.agents[len(o.agents)-1]
	}
	return spec
}

func (o *newTaskOptions) setVerify(line string) error {
	if strings.TrimSpace(line) == "" {
		return errors.New("the command is empty")
	}
	o.verify = []string{"sh", "-c", line}
	return nil
}

// A textSource reads a prompt or an answer from the arguments, or from the file that --prompt-file names.
type textSource struct {
	// noun says in messages what the text is, such as "prompt" or "answer".
	noun string
	path string
	// isOptional makes read return "" if no text is given.
	isOptional bool
}

func (s *textSource) addFlag(flags *pflag.FlagSet, noun string) {
	s.noun = noun
	flags.StringVar(&s.path, "prompt-file", "", "read the "+noun+" from `FILE`, or from standard input if FILE is -")
}

// read returns the text. A single argument "-" means standard input, just as it does for --prompt-file.
func (s *textSource) read(args []string) (string, error) {
	hasFile := s.path != ""
	hasArgs := len(args) > 0
	if s.isOptional && !hasFile && !hasArgs {
		return "", nil
	}
	if hasFile == hasArgs { // both, or neither
		return "", hint.Wrap(fmt.Errorf("give the %s either as an argument or with --prompt-file", s.noun),
			"if the "+s.noun+" starts with a dash, put -- before it")
	}

	var text string
	var err error
	switch {
	case s.path == "-" || slices.Equal(args, []string{"-"}):
		text, err = task.ReadPrompt(os.Stdin)
	case hasFile:
		text, err = readPromptFile(s.path)
	default:
		text, err = task.CleanPrompt([]byte(strings.Join(args, " ")))
	}
	if err != nil {
		return "", fmt.Errorf("reading the %s: %w", s.noun, err)
	}
	return text, nil
}

func readPromptFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	return task.ReadPrompt(file)
}
