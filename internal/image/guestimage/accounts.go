package guestimage

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file adapts a container image's own files to a guest.

// essentialFiles returns files that every guest needs. Some images, such as distroless images, lack them. An entry with
// Keep is written only if the image has nothing at that path.
func essentialFiles() []proto.File {
	// Debian's /etc/profile replaces PATH, which would drop the image's own directories and the sandbox's tools.
	const restorePath = `[ -z "$` + PathVariable + `" ] || PATH=$` + PathVariable + "\n"
	return []proto.File{
		{Path: "/bin/sh", Link: proto.HostShell, Keep: true},
		{Path: "/usr/bin/env", Link: proto.HostRoot + "/usr/bin/env", Keep: true},
		{Path: "/tmp", Mode: fs.ModeDir | fs.ModeSticky | 0o777},
		{Path: "/var/tmp", Mode: fs.ModeDir | fs.ModeSticky | 0o777, Keep: true},
		{Path: "/var/run", Link: "../run", Keep: true},
		{Path: "/var/log", Mode: fs.ModeDir | 0o755, Keep: true},
		{Path: "/root", Mode: fs.ModeDir | 0o700, Keep: true},
		{Path: "/etc/mtab", Link: "../proc/self/mounts", Keep: true},
		{Path: "/etc/profile.d/00-vivarium.sh", Content: []byte(restorePath)},
	}
}

// PathVariable holds a copy of PATH in a guest that boots a container image. A login shell restores PATH from the copy.
const PathVariable = "VIVARIUM_PATH"

var errNoSuchUser = errors.New("no such user")

// accounts are an image's /etc/passwd and /etc/group, changed so that the guest's ordinary user has [proto.UserID].
type accounts struct {
	user          proto.Account
	passwd, group table
}

// A table is /etc/passwd or /etc/group, split into lines and fields. The first field is a name, and the third an ID.
type table [][]string

func parseTable(text string, fieldCount int) table {
	var rows table
	for line := range strings.Lines(text) {
		if fields := strings.Split(strings.TrimRight(line, "\r\n"), ":"); len(fields) == fieldCount {
			rows = append(rows, fields)
		}
	}
	return rows
}

// find returns the index of the row with a name, or -1.
func (t table) find(name string) int {
	return slices.IndexFunc(t, func(row []string) bool { return row[0] == name })
}

// withFirst returns the table with row at its start, and without any other row of the same name. The position matters
// if another row has the same ID, because a lookup by ID returns the first match.
func (t table) withFirst(row []string) table {
	return append(table{row}, slices.DeleteFunc(t, func(other []string) bool { return other[0] == row[0] })...)
}

func (t table) file(path string) proto.File {
	var content []byte
	for _, row := range t {
		content = append(content, strings.Join(row, ":")+"\n"...)
	}
	return proto.File{Path: path, Content: content}
}

// newAccounts gives [proto.UserID] to the user whose name or number is userName, because every guest's ordinary user
// has that ID. If userName is [proto.User], that user is created. Any other user must exist in the image.
func newAccounts(passwd, group, userName string) (accounts, error) {
	const (
		passwdFieldCount, groupFieldCount = 7, 4
		// These are indexes into a row of /etc/passwd.
		idField, groupField, homeField = 2, 3, 5
	)
	id := fmt.Sprint(proto.UserID)
	a := accounts{passwd: parseTable(passwd, passwdFieldCount), group: parseTable(group, groupFieldCount)}

	row := []string{proto.User, "x", id, id, "", proto.HomeDir, "/bin/sh"}
	if userName != proto.User {
		isWanted := func(other []string) bool { return other[0] == userName || other[idField] == userName }
		index := slices.IndexFunc(a.passwd, isWanted)
		if index < 0 {
			return accounts{}, errNoSuchUser
		}
		row = slices.Clone(a.passwd[index])
	}
	row[idField] = id
	row[groupField] = id
	// A directory of the guest's disk is mounted over the user's home. A system account's home may be a directory that
	// must stay visible, such as / or /usr/sbin, so any home that is not directly in /home is replaced.
	if path.Dir(path.Clean(row[homeField])) != "/home" {
		row[homeField] = proto.HomeDir
	}
	a.user = proto.Account{Name: row[0], Home: path.Clean(row[homeField])}

	a.passwd = a.passwd.withFirst(row)
	a.group = a.group.withFirst([]string{a.user.Name, "x", id, ""})
	if a.passwd.find("root") < 0 {
		a.passwd = a.passwd.withFirst([]string{"root", "x", "0", "0", "root", "/root", "/bin/sh"})
	}
	if a.group.find("root") < 0 {
		a.group = a.group.withFirst([]string{"root", "x", "0", ""})
	}
	a.joinDockerGroup()
	return a, nil
}

// joinDockerGroup lets the user reach the socket of the guest's Docker daemon.
func (a *accounts) joinDockerGroup() {
	const membersField = 3
	index := a.group.find("docker")
	if index < 0 {
		// The docker group usually has the ID 999, but images often use that ID for a database's account.
		a.group = append(a.group, []string{"docker", "x", "60999", a.user.Name})
		return
	}
	row := a.group[index]
	row[membersField] = strings.TrimPrefix(row[membersField]+","+a.user.Name, ",") // The list may have been empty.
}

func (a accounts) files() []proto.File {
	return []proto.File{a.passwd.file("/etc/passwd"), a.group.file("/etc/group")}
}
