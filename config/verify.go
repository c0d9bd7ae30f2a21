package config

// A Verify says how to check the work of each task.
type Verify struct {
	// Command runs on a fresh checkout of the task's branch, and must exit with 0. A shell line is stored as "sh", "-c"
	// and the line.
	Command []string `json:"command"`
	// Retries is how many times the agent is asked to fix its work after Command has failed.
	Retries int `json:"retries,omitempty"`
}

func decodeVerify(b *block) *Verify {
	defer b.finish()
	const maxRetries = 20
	if b.isOmitted() {
		return nil
	}
	b.require("command", `"make test"`)
	return &Verify{
		Command: b.command("command", `["make", "test"]`),
		Retries: b.integer("retries", 0, 0, maxRetries),
	}
}
