package plan

import (
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/store"
	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

func applied(t *testing.T, image config.Image, body string) *store.Applied {
	file, err := config.Parse("/p/vivarium.hcl", []byte("sandbox \"dev\" {\n"+body+"\n}"), config.Options{})
	testenv.Must(t, err)
	files, err := gen.Generate(file.Sandboxes[0])
	testenv.Must(t, err)
	return &store.Applied{Sandbox: file.Sandboxes[0], Files: files, Image: image, Shares: file.Sandboxes[0].Mounts()}
}

func TestDecide(t *testing.T) {
	for body, want := range map[string][2]Action{
		"# a comment\ncpus = 2":                     {None, None},
		`env = { A = "b" }`:                         {Live, Live},
		"network {\nforward \"a\" { guest = 1 }\n}": {Live, Live},
		`network { mode = "none" }`:                 {Restart, Restart},
		`workspace { mode = "read-only" }`:          {Restart, Restart},
		`disk = "30G"`:                              {Restart, Restart},
		`git { name = "A" }`:                        {Restart, Restart},
		`tools = ["git"]`:                           {Restart, Rebuild},
		`agent "a" { kind = "codex" }`:              {Restart, Rebuild},
		`docker {}`:                                 {Restart, Rebuild},
	} {
		for i, image := range []config.Image{config.HostImage, config.NixOSImage} {
			if got, err := Decide(applied(t, image, ""), applied(t, image, body), true); got != want[i] || err != nil {
				t.Errorf("%s, on %s: got %s, %v; want %s", body, image, got, err, want[i])
			}
		}
	}
	same := applied(t, config.NixOSImage, "")
	created, _ := Decide(nil, same, false)
	started, _ := Decide(same, same, false)
	switched, _ := Decide(applied(t, config.HostImage, ""), same, true)
	if created != Create || started != Start || switched != Rebuild {
		t.Errorf("got %s, %s and %s", created, started, switched)
	}
}
