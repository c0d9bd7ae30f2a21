// Package kubeconfig turns a guest's kubeconfig into one that is safe for the host's kubectl.
//
// A kubeconfig can name commands to run, files to read and proxies to use. So the guest's file is never
// passed on: a new file is written from the few values that are needed to reach the cluster.
package kubeconfig

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strconv"

	"go.yaml.in/yaml/v3"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// MaxSize is the most that a caller should read of the guest's kubeconfig, in bytes.
const MaxSize = 1 << 20

// A file is a kubeconfig, reduced to the fields that this package reads or writes.
type file struct {
	APIVersion     string  `yaml:"apiVersion"`
	Kind           string  `yaml:"kind"`
	CurrentContext string  `yaml:"current-context"`
	Clusters       []entry `yaml:"clusters"`
	Contexts       []entry `yaml:"contexts"`
	Users          []entry `yaml:"users"`
}

// An entry is an element of one of a kubeconfig's three lists. It has a name and one of the other fields.
type entry struct {
	Name    string  `yaml:"name"`
	Cluster cluster `yaml:"cluster,omitempty"`
	Context context `yaml:"context,omitempty"`
	User    user    `yaml:"user,omitempty"`
}

type cluster struct {
	Server    string `yaml:"server"`
	Authority string `yaml:"certificate-authority-data"`
}

type context struct {
	Cluster string `yaml:"cluster"`
	User    string `yaml:"user"`
}

type user struct {
	Certificate string `yaml:"client-certificate-data"`
	Key         string `yaml:"client-key-data"`
}

// Rewrite returns a kubeconfig for the current context of the guest's kubeconfig. In the result, the cluster, the
// context and the user are all called name. forwards are the sandbox's forwarded ports, and must include the cluster's
// port. The result reaches the cluster at that forward's address on the host.
func Rewrite(guestConfig []byte, name string, forwards []config.Forward) ([]byte, error) {
	var untrusted file
	if err := yaml.Unmarshal(guestConfig, &untrusted); err != nil {
		return nil, fmt.Errorf("reading the guest's kubeconfig: %w", err)
	}
	// A missing entry gives empty values, which forwardedServer or reencode then refuses.
	current := findEntry(untrusted.Contexts, untrusted.CurrentContext).Context
	currentCluster := findEntry(untrusted.Clusters, current.Cluster).Cluster
	currentUser := findEntry(untrusted.Users, current.User).User

	server, err := forwardedServer(currentCluster.Server, forwards)
	if err != nil {
		return nil, err
	}
	currentCluster.Server = server
	for _, field := range []*string{&currentCluster.Authority, &currentUser.Certificate, &currentUser.Key} {
		*field, err = reencode(*field)
		if err != nil {
			return nil, err
		}
	}

	return yaml.Marshal(file{
		APIVersion:     "v1",
		Kind:           "Config",
		CurrentContext: name,
		Clusters:       []entry{{Name: name, Cluster: currentCluster}},
		Contexts:       []entry{{Name: name, Context: context{Cluster: name, User: name}}},
		Users:          []entry{{Name: name, User: currentUser}},
	})
}

// findEntry returns the first entry of that name, or an empty entry.
func findEntry(entries []entry, name string) entry {
	for _, e := range entries {
		if e.Name == name {
			return e
		}
	}
	return entry{}
}

// forwardedServer returns the URL at which the host reaches a server of the guest. Only the port of guestURL is used.
func forwardedServer(guestURL string, forwards []config.Forward) (string, error) {
	parsed, err := url.Parse(guestURL)
	if err != nil || parsed.Port() == "" {
		return "", hint.Wrap(errors.New("the guest's kubeconfig has no current cluster with a port"),
			"create a cluster in the guest, for example with `kind create cluster`")
	}
	port := parsed.Port()

	i := slices.IndexFunc(forwards, func(f config.Forward) bool { return strconv.Itoa(int(f.Guest)) == port })
	if i < 0 {
		return "", hint.Wrap(fmt.Errorf("the cluster's port, %s, is not forwarded", port),
			fmt.Sprintf(`add forward "kubernetes" { guest = %s } to the network block, and apply`, port))
	}
	address := forwards[i].Address
	if !address.IsValid() || address.IsUnspecified() {
		address = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return "https://" + netip.AddrPortFrom(address, forwards[i].Host).String(), nil
}

// reencode decodes a certificate or a key and encodes it again, so that the result is nothing but base64.
func reencode(data string) (string, error) {
	decoded, err := base64.StdEncoding.DecodeString(data)
	if err != nil || len(decoded) == 0 {
		return "", hint.Wrap(errors.New("the guest's kubeconfig does not hold its certificates itself"),
			"in the guest, replace it with the output of `kubectl config view --flatten`")
	}
	return base64.StdEncoding.EncodeToString(decoded), nil
}
