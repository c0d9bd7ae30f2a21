package idlemem

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// TestDropPages maps a file as a loader maps code, and a second file as a loader maps data that it relocates.
func TestDropPages(t *testing.T) {
	const size = 64 << 10
	dir := t.TempDir()
	content := bytes.Repeat([]byte("x"), size)
	mapFile := func(name string, protection int) []byte {
		testenv.Must(t, os.WriteFile(dir+name, content, 0o600))
		file, err := os.Open(dir + name)
		testenv.Must(t, err)
		defer file.Close()
		pages, err := unix.Mmap(int(file.Fd()), 0, size, protection, unix.MAP_PRIVATE|unix.MAP_POPULATE)
		testenv.Must(t, err)
		t.Cleanup(func() { testenv.Must(t, unix.Munmap(pages)) })
		return pages
	}
	readSmaps := func() string {
		smaps, err := os.ReadFile("/proc/self/smaps")
		testenv.Must(t, err)
		return string(smaps)
	}
	residentKiB := func(name string) string {
		pattern := fmt.Sprintf(`(?s)%s\n.*?Rss: +(\d+)`, regexp.QuoteMeta(dir+name))
		return regexp.MustCompile(pattern).FindStringSubmatch(readSmaps())[1]
	}

	code := mapFile("/code", unix.PROT_READ)
	relocated := mapFile("/relocated", unix.PROT_READ|unix.PROT_WRITE)
	relocated[0] = 'r'
	testenv.Must(t, unix.Mprotect(relocated, unix.PROT_READ))
	writable := mapFile("/writable", unix.PROT_READ|unix.PROT_WRITE)
	mapFile("/other", unix.PROT_READ)
	testenv.Equal(t, residentKiB("/code"), "64")

	var mappings []mapping
	for _, name := range []string{"/code", "/relocated", "/writable"} {
		mappings = append(mappings, unchangedMappings(readSmaps(), dir+name)...)
	}
	writable[0] = 'w'
	dropPages(mappings)

	testenv.Equal(t, residentKiB("/code"), "0")
	testenv.Equal(t, residentKiB("/other"), "64")
	testenv.Equal(t, string(code), string(content))
	testenv.Equal(t, string(relocated[:2]), "rx")
	testenv.Equal(t, string(writable[:2]), "wx")
}

func TestAMappingWithSwappedPagesIsKept(t *testing.T) {
	const smaps = `1000-2000 r--p 00000000 fe:00 7    /bin/a b
Anonymous:             0 kB
Swap:                  4 kB
2000-3000 r-xp 00001000 fe:00 7    /bin/a b
Anonymous:             0 kB
Swap:                  0 kB
`
	testenv.Equal(t, fmt.Sprintf("%x", unchangedMappings(smaps, "/bin/a b")), "[{2000 3000}]")
}
