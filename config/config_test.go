package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func parse(src string, opts Options) (*Sandbox, error) {
	file, err := Parse("/project/vivarium.hcl", []byte(src), opts)
	if err != nil {
		return nil, err
	}
	return file.Sandboxes[0], nil
}

func mustParse(t *testing.T, src string) *Sandbox {
	t.Helper()
	s, err := parse(src, Options{})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// devSandbox returns a configuration with one sandbox, named "dev", that has the given body.
func devSandbox(body string) string { return "sandbox \"dev\" {\n" + body + "\n}\n" }

func asJSON(s *Sandbox) string {
	encoded, _ := json.Marshal(s)
	return string(encoded)
}

func TestDefaults(t *testing.T) {
	want := `{"name":"dev","dir":"/project","file":"vivarium.hcl","hypervisor":"qemu","isolation":"vm","image":"auto",` +
		`"channel":"serial","cpus":2,"memory":4294967296,"disk":21474836480,` +
		`"workspace":{"source":".","target":"/workspace","mode":"read-write"},"network":{"mode":"internet"},"git":{}}`
	if got := asJSON(mustParse(t, `sandbox "dev" {}`)); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestEncodingAndWhitespaceDoNotMatter(t *testing.T) {
	clean := "# é\n" + devSandbox("  memory = \"1GiB\"\n"+
		"  env = { A = <<-END\n    two\n    lines\n  END\n  }\n"+
		"  tools = [\"git\"]")
	encode := func(endianness unicode.Endianness, bom unicode.BOMPolicy) string {
		encoded, _ := unicode.UTF16(endianness, bom).NewEncoder().String(strings.ReplaceAll(clean, "\n", "\r\n"))
		return encoded
	}
	want := asJSON(mustParse(t, clean))
	for name, src := range map[string]string{
		"BOM":             "\ufeff" + clean,
		"CRLF":            strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":              strings.ReplaceAll(clean, "\n", "\r"),
		"tabs":            strings.ReplaceAll(clean, "  ", "\t"),
		"no final LF":     strings.TrimSpace(clean),
		"no-break spaces": strings.ReplaceAll(clean, " = ", "\u00a0=\u00a0"),
		"UTF-16LE":        encode(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16BE":        encode(unicode.BigEndian, unicode.UseBOM),
	} {
		t.Run(name, func(t *testing.T) {
			if got := asJSON(mustParse(t, src)); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		})
	}
}

func TestUTF16WithoutAByteOrderMarkIsRefused(t *testing.T) {
	encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewEncoder().String(`sandbox "dev" {}`)
	if _, err := Parse("/project/vivarium.hcl", []byte(encoded), Options{}); err == nil {
		t.Error("the file was accepted")
	}
}

func TestSpellingsAreEqual(t *testing.T) {
	for canonical, spellings := range map[string][]string{
		`memory = "4GiB"`: {
			`memory = "4g"`, `memory = "4 GB"`, `memory = "4096MIB"`, `memory = "4Gi"`, `memory = " 4.0gib "`, `memory = null`,
		},
		`memory = "1536MiB"`: {`memory = "1.5G"`, `memory = "1610612736b"`, `memory = "1572863k"`},
		`cpus = 2`: {
			`hypervisor = "QEMU"`,
			`image = " Auto"`,
			`network { mode = "INTERNET" }`,
			`cpus = "2"`,
			`workspace { source = "./" }`,
		},
		`tools = ["a", "b"]`: {
			`tools = ["b", "a", "b"]`,
			`tools = ["pkgs.a", "nixpkgs#b", null]`,
			`tools = toset(split(",", "b,a"))`,
		},
		`env = { N = "1" }`: {
			`env = { N = 1, M = null }`,
			`env = { for k in ["n"] : upper(k) => length("x") }`,
			`env = { N = try(tonumber("x"), 1) }`,
			`env = { N = coalesce("", null, 1) }`,
		},
	} {
		want := asJSON(mustParse(t, devSandbox(canonical)))
		for _, spelling := range spellings {
			got := asJSON(mustParse(t, devSandbox(spelling)))
			if got != want {
				t.Errorf("%s\ngot  %s\nwant %s", spelling, got, want)
			}
		}
	}
}

func TestMistakes(t *testing.T) {
	for body, want := range map[string]string{
		`memory = 4096`:                       `A size needs a unit: "4096MiB"`,
		`memory = "lots"`:                     `a number and a unit`,
		`memory = "1MiB"`:                     `from 256MiB to 4TiB`,
		`disk = "99999999999999999999T"`:      `from 64MiB to 15TiB`,
		`cpus = 1.5`:                          `whole number from 1 to 255`,
		`cpus = "many"`:                       `Wrong type for "cpus"`,
		`image = host`:                        `image = "host"`,
		`memroy = "1G"`:                       `Did you mean "memory"?`,
		`isolated = true`:                     `Unknown setting "isolated"`,
		`network = {}`:                        `"network" is a block`,
		`env {}`:                              `"env" is not a block`,
		`tools = "git"`:                       `tools = ["git", "ripgrep"]`,
		`tools = ["git; rm"]`:                 `not a nixpkgs attribute name`,
		`env = { "A B" = "" }`:                `Invalid variable name`,
		`env = { A = "\u0000" }`:              `no NUL`,
		`env = { A = "${HOME}" }`:             `"$${" stands for a literal`,
		`env = { A = file("/etc/passwd") }`:   `no function named "file"`,
		`share {}`:                            `It takes one name`,
		`share "x" {}`:                        `Missing "source"`,
		`share "x" { source = "~bob" }`:       `Only "~/" is expanded`,
		`share "a b" { source = "." }`:        `Invalid name`,
		`workspace { target = "work" }`:       `absolute path`,
		`workspace { target = "/a/../proc" }`: `system needs /proc`,
		`docker { subnet = "10.0.0.0/16" }`:   `overlaps the guest's own link`,
		`docker { subnet = "8.8.0.0/16" }`:    `inside 10.0.0.0/8`,
		`docker { subnet = "172.21.0.0/14" }`: `Did you mean "172.20.0.0/14"?`,
		`agent "a" { kind = "claude" }`:       `"claude-code", "codex", "gemini-cli", `,
		`agent "a" { kind = "command" }`:      `Missing "command"`,
		`provider "antropic" {}`:              `Did you mean "anthropic"?`,
		`provider "openai" { base_url = "https://me:key@x" }`:                     `Take the credential out`,
		"agent \"a\" {\nkind=\"codex\"\nmodel=\"m-9\"\nbudget { usd = 5 }\n}":     `needs a price`,
		"agent \"a\" {\nkind=\"codex\"\ntimeout=60\n}":                            `with its unit`,
		"agent \"a\" {\nkind=\"codex\"\nmemory=\"5G\"\n}":                         `More memory than the sandbox`,
		"agent \"a\" {\nkind=\"codex\"\nfiles=[\"~/../x\"]\n}":                    `in your home directory`,
		"agent \"a\" {\nkind=\"codex\"\nseccomp=\"../p.json\"\n}":                 `inside the project`,
		"agent \"a\" {\nkind=\"gemini-cli\"\nauth=\"login\"\nbudget{tokens=5}\n}": `needs the gateway`,
		`git { name = "a\nb" }`:                                                   `line breaks`,
		`cpus = var.n`:                                                            `Declare it in a variable block`,
		"docker {}\ndocker {}":                                                    `There is one on line 2 already`,
		"network {\nforward \"a\" {}\n}":                                          `Missing "guest"`,
		`hypervisor = "kvmtool"`:                                                  `kvmtool cannot share the workspace`,
		"hypervisor=\"crosvm\"\nchannel=\"serial\"":                               `crosvm cannot use the serial channel`,
		"share \"a\" {\nsource=\".\"\ntarget=\"/workspace/\"\n}":                  `Target used twice`,
		"network {\nforward \"a\" {\nhost=80\nguest=1\n}\n" +
			"forward \"b\" {\nhost=80\nguest=2\naddress=\"0.0.0.0\"\n}\n}": `Port forwarded twice`,
	} {
		_, err := parse(devSandbox(body), Options{})
		mistakes, _ := errors.AsType[*Error](err)
		isOneMistake := mistakes != nil && len(mistakes.Diagnostics) == 1
		if !isOneMistake || !strings.Contains(err.Error(), want) || mistakes.Diagnostics[0].Line < 2 {
			t.Errorf("%s: want one mistake, at its line, with %q; got:\n%v", body, want, err)
		}
	}
}

func TestRefusesInputThatIsTooCostly(t *testing.T) {
	// doubling returns a file with a chain of locals. In step, N is the number of a local and P is the previous number.
	doubling := func(step string) string {
		src := "locals {\nl0 = [\"0123456789\"]\ns0 = \"0123456789\"\n"
		for i := 1; i < 60; i++ {
			src += strings.NewReplacer("N", fmt.Sprint(i), "P", fmt.Sprint(i-1)).Replace(step) + "\n"
		}
		return src + "}\n" + devSandbox("")
	}
	env := func(expr string) string { return devSandbox("env = { A = " + expr + " }") }
	const costly = "Expression too costly"
	loops := `[for a in range(1000) : [for b in range(1000) : [for c in range(1000) : 1]]]`
	for name, test := range map[string][2]string{
		"size":       {devSandbox("") + strings.Repeat("#", 1<<20), "over 1 MiB"},
		"brackets":   {env(strings.Repeat("(", 100000)), "Nested too deeply"},
		"blocks":     {strings.Repeat("a {\n", 65) + strings.Repeat("}\n", 65), "Nested too deeply"},
		"directives": {env(`"` + strings.Repeat("%{if true}", 100) + `"`), "Nested too deeply"},
		"operators":  {env(strings.Repeat("!", 100000) + "true"), "Expression too long"},
		"strings":    {doubling(`sN = "${local.sP}${local.sP}"`), costly},
		"lists":      {doubling(`lN = [local.lP, local.lP]`), costly},
		"concat":     {doubling(`lN = concat(local.lP, local.lP)`), costly},
		"loops":      {env(loops), costly},
		"try":        {env("try(" + loops + `, "x")`), costly},
		"format":     {env(`format("%9999999999d", 1)`), costly},
		"null":       {env(`format("%999999999s%v", "x", null)`), costly},
		"key":        {devSandbox(`env = { (tonumber("1e99999999")) = 1 }`), costly},
		"indent":     {env(`indent(9999999999, "a\nb")`), costly},
		"product":    {env(`setproduct(range(1000), range(1000), range(1000))`), costly},
		"number":     {env(`1e99999999`), costly},
		"modulo":     {env(`"1e99999999" % 7`), costly},
		"cycle":      {"locals {\na = local.b\nb = local.a\n}\n" + devSandbox(""), "a -> b -> a"},
	} {
		t.Run(name, func(t *testing.T) {
			src, want := test[0], test[1]
			_, err := parse(src, Options{})
			if err == nil || !strings.Contains(err.Error(), want) || len(err.Error()) > 1000 {
				t.Errorf("want a short error with %q, got %.1000v", want, err)
			}
		})
	}
	allowed := mustParse(t, env(strings.Repeat("(", 62)+"1"+strings.Repeat(")", 62)))
	const manyTools = `tools = flatten([for a in range(30) : [for b in range(30) : format("t%d-%02d", a, b)]])`
	large := mustParse(t, devSandbox(manyTools))
	if allowed.Env["A"] != "1" || len(large.Tools) != 900 {
		t.Errorf("within the limits: got %v and %d tools", allowed.Env, len(large.Tools))
	}
}

func TestVariables(t *testing.T) {
	const src = `
variable "cpus" {
  type = number
  validation {
    condition     = var.cpus < 9
    error_message = "Too many for CI."
  }
}
variable "tools" { default = ["git"] }
locals {
  all  = concat(local.base, var.tools)
  base = ["jq"]
}
sandbox "dev" {
  cpus  = var.cpus
  tools = local.all
}`
	s, err := parse(src, Options{
		Vars:    map[string]string{"cpus": "3"},
		Environ: []string{"VIVARIUM_VAR_cpus=5", `VIVARIUM_VAR_tools=["go"]`, "VIVARIUM_VAR_other=1"},
	})
	if err != nil || s.CPUs != 3 || fmt.Sprint(s.Tools) != "[go jq]" {
		t.Errorf("got %+v, %v", s, err)
	}
	for want, vars := range map[string]map[string]string{
		"pass --var cpus=VALUE": nil,
		"Too many for CI.":      {"cpus": "9"},
		"of type number":        {"cpus": "x"},
		`Did you mean "tools"?`: {"cpus": "1", "tool": "x"},
		"<value of var.tools>":  {"cpus": "1", "tools": "["},
	} {
		_, err := parse(src, Options{Vars: vars})
		if err == nil || !strings.Contains(err.Error(), want) || strings.Count(err.Error(), "Error:") != 1 {
			t.Errorf("%v: want one error with %q, got %v", vars, want, err)
		}
	}
}

func TestLocalFile(t *testing.T) {
	dir := t.TempDir()
	write := func(name, content string) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	path := filepath.Join(dir, FileName)
	write(FileName, "variable \"n\" { default = 1 }\nlocals { m = \"1G\" }\n"+
		devSandbox("cpus = var.n\nmemory = local.m\ntools = [\"a\"]\nnetwork { mode = \"none\" }"))
	write(LocalFileName, "variable \"n\" { default = 7 }\nlocals { m = \"2G\" }\n"+
		devSandbox("tools = [\"b\"]\nnetwork {\nforward \"w\" { guest = 1 }\n}"))

	for noLocal, want := range map[bool]string{false: "7 2GiB [b] none 1", true: "1 1GiB [a] none 0"} {
		file, err := Load(path, Options{NoLocal: noLocal})
		if err != nil {
			t.Fatal(err)
		}
		s := file.Sandboxes[0]
		got := fmt.Sprint(s.CPUs, " ", s.Memory, " ", s.Tools, " ", s.Network.Mode, " ", len(s.Network.Forwards))
		if got != want {
			t.Errorf("NoLocal %v: got %s, want %s", noLocal, got, want)
		}
	}

	other := filepath.Join(t.TempDir(), FileName)
	if err := os.Symlink(path, other); err != nil {
		t.Fatal(err)
	}
	_, err := Load(other, Options{})
	if err == nil || !strings.Contains(err.Error(), "leads out of its directory") {
		t.Errorf("a link to another project: got %v", err)
	}

	write(LocalFileName, `sandbox "dve" {}`)
	_, err = Load(path, Options{})
	if err == nil || !strings.Contains(err.Error(), "on vivarium.local.hcl line 1") {
		t.Errorf("a misspelt sandbox: got %v", err)
	}
}

func TestHostnamesAreDistinctAndValid(t *testing.T) {
	long := strings.Repeat("a", 80)
	seen := map[string]bool{}
	for _, name := range []string{"dev", "Dev", "my_box", "my-box", "box-", long + "1", long + "2"} {
		hostname := (&Sandbox{Name: name}).Hostname()
		hasOtherCharacters := strings.Trim(hostname, "abcdefghijklmnopqrstuvwxyz0123456789-") != ""
		if seen[hostname] || len(hostname) > 63 || hasOtherCharacters || strings.HasSuffix(hostname, "-") {
			t.Errorf("%s became %s", name, hostname)
		}
		seen[hostname] = true
	}
}

func FuzzParse(f *testing.F) {
	f.Add(devSandbox(`memory = "1.5G"`))
	f.Add("variable \"a\" {\ntype = object({ b = optional(string, \"c\") })\ndefault = {}\n}\n" +
		devSandbox(`env = { for k, v in var.a : k => "%{if true}${v}%{endif}" }`))
	f.Add(devSandbox(`tools = formatlist("%s", [{ a = "b" }][*].a)`))
	f.Add("\xff\xfe\x00\x1b[2J")
	f.Fuzz(func(t *testing.T, src string) {
		_, err := parse(src, Options{})
		if err != nil && strings.ContainsAny(err.Error(), "\x1b\x00\r\u009b") {
			t.Errorf("control characters in %q", err)
		}
	})
}

func TestACostlyExpressionIsTheOnlyMistakeReported(t *testing.T) {
	_, err := parse(devSandbox("git {\nname = format(\"%9999999999d\", 1)\nemail = \"a@example.com\"\n}"), Options{})
	if err == nil || strings.Count(err.Error(), "Error:") != 1 {
		t.Errorf("want one mistake, got:\n%v", err)
	}
}
