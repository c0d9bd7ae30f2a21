//go:build vm

package e2e

import (
	"fmt"
	"os/exec"
	"testing"
)

// packTree writes an archive of 20,000 small files, 50 to a directory, to the project's file packages.tar.
func (p *project) packTree() {
	tree := map[string]string{}
	content := string(randomBytes(1 << 10))
	for i := range scaled(20_000) {
		tree[fmt.Sprintf("../tree/%d/%d", i/50, i)] = content
	}
	p.write(tree)
	p.onHost("tar -cf packages.tar -C ../tree .; rm -r ../tree")
}

// BenchmarkCachedSetup compares a sandbox whose setup has installed 20,000 files with a sandbox that has no setup.
func BenchmarkCachedSetup(b *testing.B) {
	p := benchProject(b, `image = "host"
		setup {
		  command = "mkdir node_modules && tar -xf packages.tar -C node_modules"
		  inputs  = ["package-lock.json"]
		}`)
	p.packTree()
	p.write(map[string]string{
		"package-lock.json": string(randomBytes(500 << 10)),
		"plain.hcl":         `sandbox "dev" {` + "\n  image = \"host\"\n  memory = \"1GiB\"\n}\n",
	})
	p.commitAll()
	p.expect(p.runShell("find node_modules -type f | wc -l"), fmt.Sprint(scaled(20_000)))
	compare(b, p, 15, p.commandFunc("run", "--", "true"), p.commandFunc("run", "--file=plain.hcl", "--", "true"))
	p.ok("destroy", "--file=plain.hcl")
}

// BenchmarkHiddenDirectory unpacks 20,000 files into a new hidden directory, and into another directory of the disk.
func BenchmarkHiddenDirectory(b *testing.B) {
	p := benchProject(b, "image = \"host\"\nworkspace { hide = [\"node_modules\"] }")
	p.packTree()
	p.ok("apply")
	p.sh("cp packages.tar ~")
	unpackIn := func(dir string) func() *exec.Cmd {
		return func() *exec.Cmd {
			p.sh("rm -rf node_modules ~/node_modules; sync")
			return p.command("exec", "--", "sh", "-ec", "cd "+dir+"; mkdir node_modules; tar -xf ~/packages.tar -C node_modules")
		}
	}
	compare(b, p, 5, unpackIn("/workspace"), unpackIn("~"))
}
