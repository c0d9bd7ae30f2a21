//go:build vm

package e2e

import (
	"fmt"
	"net/http"
	"net/http/cgi"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// registryScript makes one small package for each client, in a directory for each registry's name.
const registryScript = `
mkdir -p registries/work; cd registries/work
publish() { mkdir -p "../${1%/*}"; cat >"../$1"; }

mkdir package; echo '{"name":"@me/pkg","version":"1.0.0"}' >package/package.json
tar -cz package | publish registry.npmjs.org/tarballs/pkg-1.0.0.tgz
publish registry.npmjs.org/@me/pkg <<-END
	{"name":"@me/pkg","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"@me/pkg","version":"1.0.0",
	"dist":{"tarball":"https://registry.npmjs.org/tarballs/pkg-1.0.0.tgz"}}}}
END

mkdir pkg-1.0.dist-info; touch pkg-1.0.dist-info/RECORD
printf 'Metadata-Version: 2.1\nName: pkg\nVersion: 1.0\n' >pkg-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >pkg-1.0.dist-info/WHEEL
python3 -m zipfile -c wheel.zip pkg-1.0.dist-info
wheel=files.pythonhosted.org/packages/pkg-1.0-py3-none-any.whl
publish $wheel <wheel.zip
echo "<!DOCTYPE html><a href='https://$wheel'>pkg</a>" | publish pypi.org/simple/pkg/index.html

echo '{"Version":"v1.0.0"}' | publish 'proxy.golang.org/example.com/!pkg/@v/v1.0.0.info'
echo 'module example.com/Pkg' | publish 'proxy.golang.org/example.com/!pkg/@v/v1.0.0.mod'
python3 -c 'import zipfile; zipfile.ZipFile("m.zip", "w").writestr("example.com/Pkg@v1.0.0/a.go", "package a")'
publish storage.googleapis.com/proxy-golang-org-prod/m.zip <m.zip

mkdir -p pack-1.0.0/src; touch pack-1.0.0/src/lib.rs
printf '[package]\nname = "pack"\nversion = "1.0.0"\n' >pack-1.0.0/Cargo.toml
tar -czf crate pack-1.0.0; publish static.crates.io/crates/pack/1.0.0/download <crate
echo '{"dl":"https://static.crates.io/crates","api":"https://crates.io"}' | publish index.crates.io/config.json
printf '{"name":"pack","vers":"1.0.0","deps":[],"cksum":"%s","features":{},"yanked":false}\n' \
	$(sha256sum <crate | cut -c1-64) | publish index.crates.io/pa/ck/pack

mkdir -p deb/DEBIAN
printf 'Package: g++x\nVersion: 1~a\nArchitecture: all\nMaintainer: a\nDescription: a\n' >deb/DEBIAN/control
dpkg-deb -b deb p.deb >/dev/null; publish deb.debian.org/debian/g++x_1~a.deb <p.deb
(cat deb/DEBIAN/control; printf 'Filename: g++x_1~a.deb\nSize: %s\nSHA256: %s\n' \
	$(stat -c %s p.deb) $(sha256sum <p.deb | cut -c1-64)) | publish deb.debian.org/debian/Packages

echo '<project/>' | publish repo.maven.apache.org/maven2/a.pom
mkdir -p ../github.com/me; git init -q repo; git -C repo commit -qm served --allow-empty
git clone -q --bare repo ../github.com/me/repo.git
`

// startRegistries serves the packages of registryScript under the registries' own names. It returns the number of
// requests so far that would have published something.
func startRegistries(p *project, s site) *atomic.Int64 {
	p.write(map[string]string{"../home/.gitconfig": testenv.GitConfig})
	p.onHost("cd ..; " + registryScript)
	root := filepath.Dir(p.dir) + "/registries/"

	var writes atomic.Int64
	serve := func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Host == "github.com":
			git := &cgi.Handler{
				Path: testenv.Binary("git"),
				Args: []string{"-c", "safe.directory=*", "http-backend"},
				Env:  []string{"GIT_PROJECT_ROOT=" + root + r.Host, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=agent"},
			}
			git.ServeHTTP(w, r)
		case strings.HasPrefix(r.URL.Path, "/-/npm/v1/security/"):
			_, _ = fmt.Fprint(w, "{}")
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			writes.Add(1)
		case r.Host == "proxy.golang.org" && strings.HasSuffix(r.URL.Path, ".zip"):
			http.Redirect(w, r, "https://storage.googleapis.com/proxy-golang-org-prod/m.zip?Signature=x", http.StatusFound)
		default:
			http.FileServer(http.Dir(root+r.Host)).ServeHTTP(w, r)
		}
	}
	for _, host := range testenv.RegistryNames {
		s.mux.HandleFunc(host+"/", serve)
	}
	p.Cleanup(testenv.HandleHTTP("deb.debian.org", http.HandlerFunc(serve)))
	return &writes
}

func TestPresetsWithRealClients(t *testing.T) {
	p := newProjectWithImage(t, "container", config.HostImage, `
  tools = ["nodejs", "python3", "jdk"]
  network { allow = ["@npm", "@pypi", "@go", "@crates", "@debian", "@maven", "@github-read"] }
  share "go" { source = "~/go" }
  share "rust" { source = "~/rust" }`)
	goRoot, err := exec.Command("go", "env", "GOROOT").Output()
	testenv.Must(t, err)
	p.write(map[string]string{"../home/go/.keep": "", "../home/rust/.keep": ""})
	bindUntilEnd(p, strings.TrimSpace(string(goRoot)), p.home+"/go")
	bindUntilEnd(p, assets+"/tools/rust", p.home+"/rust")
	p.addToPath("node")
	s := startSite(p)
	writes := startRegistries(p, s)
	p = p.with(s.trustedBy(p))
	p.ok("apply", "--trust")

	const refusal = "vivarium: the sandbox refused"
	for _, test := range []struct{ name, download, got, publish, refused string }{
		{
			"npm", `echo '{"name":"mine","version":"1.0.0"}' >package.json; npm install @me/pkg`, "found 0 vulnerabilities",
			"npm publish --//registry.npmjs.org/:_authToken=made-up", "403",
		},
		{
			"pip", "python3 -m pip install --target . pkg", "Successfully installed pkg-1.0",
			"curl -sS -d x https://pypi.org/pypi", refusal,
		},
		{
			"go", "GOSUMDB=off /mnt/go/bin/go mod download -json example.com/Pkg@v1.0.0", `"Sum": "h1:`,
			"curl -sS https://storage.googleapis.com/another-bucket/x", refusal,
		},
		{
			"cargo", `cargo init -q --vcs none --name mine; echo 'pack = "1"' >>Cargo.toml; cargo fetch`, "Downloaded pack",
			"CARGO_REGISTRY_TOKEN=made-up cargo publish --no-verify", refusal,
		},
		{
			"apt", `mkdir -p lists/partial; touch status; echo 'deb [trusted=yes] http://deb.debian.org/debian ./' >list
			echo "Dir::Etc \"$PWD\"; Dir::Etc::SourceList list; Dir::State \"$PWD\"; Dir::Cache \"$PWD\";" >conf
			export APT_CONFIG=conf; apt-get -qq update; apt-get -qq download g++x; ls`, "g++x_1~a_all.deb",
			"curl -sST list deb.debian.org/debian/x", refusal,
		},
		{
			"git", "git clone -q https://github.com/me/repo.git .; git fetch; git log --format=%s", "served",
			"git push origin HEAD:new", refusal,
		},
		{
			"java", `echo 'class Get { public static void main(String[] a) throws Exception {
				java.net.URI.create(a[0]).toURL().openStream().transferTo(System.out); System.out.flush(); } }' >Get.java
			java Get.java https://repo.maven.apache.org/maven2/a.pom`, "<project/>",
			"curl -sST Get.java https://repo.maven.apache.org/maven2/x", refusal,
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			p := p.in(t)
			enter := fmt.Sprintf("exec 2>&1; PATH=/mnt/rust/bin:$PATH; mkdir -p ~/%[1]s; cd ~/%[1]s; ", test.name)
			p.contains(p.sh(enter+test.download), test.got)
			p.contains(p.sh(enter+test.publish+" || true"), test.refused)
		})
	}
	p.expect(fmt.Sprint(writes.Load()), "0")
	p.contains(p.ok("net"), "by @npm: GET https://registry.npmjs.org/**", "PUT registry.npmjs.org:443/mine")
}
