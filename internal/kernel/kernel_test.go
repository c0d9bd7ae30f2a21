package kernel

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

// bzImage returns an x86 image with one setup sector and a gzipped payload.
func bzImage(version, payload string) []byte {
	image := make([]byte, 1024)
	image[0x1f1] = 1
	copy(image[0x202:], "HdrS")
	binary.LittleEndian.PutUint16(image[0x20e:], 0x100)
	copy(image[0x300:], version+" (builder) #1")
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(payload))
	_ = w.Close()
	binary.LittleEndian.PutUint32(image[0x24c:], uint32(packed.Len()))
	return append(image, packed.Bytes()...)
}

func TestNamedKernel(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("XDG_CACHE_HOME", dir+"/cache")
	t.Setenv("VIVARIUM_KERNEL", dir+"/boot/any-name")
	builtIn := "k/" + strings.Join(Essential[:len(Essential)-1], ".ko\nk/") + ".ko\n"
	testenv.WriteFiles(t, dir, map[string]string{
		"boot/any-name": string(bzImage("6.1-x", "not an ELF file")), "lib/modules/6.1-x/modules.builtin": builtIn, "lib/modules/6.1-x/modules.dep": "",
	})
	if _, err := Find(); err == nil || !strings.Contains(err.Error(), "kernel 6.1-x has no nf_tables") {
		t.Errorf("a kernel that lacks a driver: %v", err)
	}
	testenv.WriteFiles(t, dir+"/lib/modules/6.1-x", map[string]string{
		"modules.dep": "k/nf_tables.ko: k/second.ko k/the-first.ko\n", "k/nf_tables.ko": "", "k/second.ko": "", "k/the-first.ko": "",
	})
	k, err := Find()
	testenv.Must(t, err)
	files, err := k.Unpacked(t.Context(), []string{"ext4", "absent", "nf_tables", "nf_tables"})
	testenv.Must(t, err)
	unpacked, err := unpackedDir(k.Image)
	if got := strings.ReplaceAll(fmt.Sprint(files), unpacked+"/", ""); err != nil || got != "[[the_first.ko second.ko nf_tables.ko]]" {
		t.Errorf("got %s, %v", got, err)
	}
	if payload, err := extract(bzImage("", "payload")); string(payload) != "payload" {
		t.Errorf("got %q, %v", payload, err)
	}
}

func FuzzImage(f *testing.F) {
	f.Add(bzImage("6.1", "\x7fELF"))
	f.Add(bzImage("6.1", "")[:0x260])
	f.Fuzz(func(t *testing.T, image []byte) {
		dir := t.TempDir()
		testenv.WriteFiles(t, dir, map[string]string{"vmlinuz-named": string(image)})
		payload, _ := extract(image)
		if version, err := release(dir + "/vmlinuz-named"); err != nil || version == "" || hasPVHEntry(payload) && !isBzImage(image) {
			t.Errorf("release %q, %v", version, err)
		}
	})
}
