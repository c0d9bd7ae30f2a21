package checkpoint

import (
	"bytes"
	"io"
	"os"
	"slices"
	"sync"
)

// This file decides where each regular file that an undo must restore comes from. The "original" is the very inode that
// was at the path at the target checkpoint. There are three sources, in order of preference:
//
//  1. A file that is still in a share is kept, and gets any names that it lacks.
//  2. The original is moved back, if it is parked, which means that the history has a hard link to it. That takes no
//     time and no space.
//  3. A new file is made from saved content.

// A wantedFile is a regular file that one or more paths must lead to.
type wantedFile struct {
	want  state
	steps []*step
	// isHardLinked means that the file had several names. The original file must then come back if it still exists, even
	// if its content has to be rewritten. Otherwise its names would lead to different files.
	isHardLinked bool
	// kept is the step of a path whose file is kept, or nil.
	kept *step
	// originalPath leads to the original file now, or is "". contentPath leads to a file with the wanted content.
	originalPath, contentPath string
	// needsRewrite means that the original file comes back, and has the wrong content.
	needsRewrite bool
	// isEditedElsewhere means that the content comes from the original file, which the user has edited at another path.
	isEditedElsewhere bool
}

// planFiles plans fileSteps, which are the steps that want a regular file. allSteps has a step for every touched path.
func (p *plan) planFiles(fileSteps, allSteps []*step) error {
	byID := map[fileID]*wantedFile{}
	for _, s := range fileSteps {
		file := byID[s.want.ID]
		if file == nil {
			file = &wantedFile{want: s.want}
			byID[s.want.ID] = file
			p.files = append(p.files, file)
		}
		file.steps = append(file.steps, s)
		file.isHardLinked = s.want.Links > 1 || len(file.steps) > 1
		s.file = file
		s.action = replace
	}

	finder := fileFinder{plan: p, wanted: byID, touched: map[fileID][]*step{}}
	finder.allNames = sync.OnceValue(func() map[fileID][]string { return p.tree.findNames(p.scope.roots) })
	for _, s := range allSteps {
		if s.have.isFile() {
			finder.touched[s.have.ID] = append(finder.touched[s.have.ID], s)
		}
	}
	for _, file := range p.files {
		if err := finder.chooseSource(file); err != nil {
			return err
		}
	}
	return nil
}

// A fileFinder finds the files that are in the tree now.
type fileFinder struct {
	*plan
	wanted map[fileID]*wantedFile
	// touched has the steps of the paths that lead to each file.
	touched map[fileID][]*step
	// allNames returns the names of every file in the shares. It is slow, and is needed only for hard links.
	allNames func() map[fileID][]string
}

// chooseSource decides where a file comes from, and sets the actions of its steps.
func (f fileFinder) chooseSource(file *wantedFile) error {
	id := file.want.ID
	savedCopy, hasCopy := f.saved.copies[id]
	if savedCopy.isDropped {
		f.skipFile(file, whyDropped)
		return nil
	}
	// A copy is made before a file's first write, so a file that has no copy still has the wanted content.
	if file.isHardLinked || !hasCopy {
		if err := f.keepOriginal(file); err != nil {
			return err
		}
	}

	file.originalPath = f.pathOfOriginal(file)
	file.contentPath = file.originalPath
	if hasCopy {
		file.contentPath = savedCopy.path
	}
	if file.contentPath == "" {
		f.skipFile(file, whyDropped)
		return nil
	}
	// Without a copy, the content comes from the original, which the user may have edited at the path that it has now.
	if moved := f.touched[id]; len(moved) > 0 && !hasCopy {
		file.isEditedElsewhere = !f.isFileAsTheGuestLeftIt(moved[0].have)
	}

	if file.isHardLinked && file.originalPath != "" {
		file.needsRewrite = hasCopy && !f.tree.sameContent(file.originalPath, file.contentPath)
	} else if file.kept == nil {
		f.keepEqualFile(file)
	}
	if file.kept == nil {
		return nil
	}

	// A rewrite also changes the content at the kept path, which may be protected even if the selected paths are not.
	if file.needsRewrite && f.wouldBypassReview(file.kept.path, file.want) {
		f.skipFile(file, whyProtected)
		return nil
	}
	f.updateKeptFile(file)
	return nil
}

func (f fileFinder) skipFile(file *wantedFile, why string) {
	for _, s := range file.steps {
		f.skip(s, why)
	}
	file.kept = nil
	file.needsRewrite = false
}

// keepOriginal sets file.kept if the original file is in the tree under a name that it will keep.
func (f fileFinder) keepOriginal(file *wantedFile) error {
	id := file.want.ID
	for _, s := range f.touched[id] {
		isWantedPath := s.file == file
		isOtherLinkThatStays := file.isHardLinked && s.action == leave
		if isWantedPath || (isOtherLinkThatStays && file.kept == nil) {
			file.kept = s
		}
	}
	if file.kept != nil || !file.isHardLinked || f.isParkedUnchanged(file) {
		return nil
	}

	// Look for a hard link to the file at a path that the guest has not touched.
	names := f.allNames()[id]
	untouched := slices.IndexFunc(names, func(path string) bool { return f.steps[path] == nil })
	if untouched < 0 {
		return nil
	}
	path := names[untouched]
	have, err := f.tree.stat(path)
	file.kept = &step{path: path, have: have, want: file.want, file: file}
	f.steps[path] = file.kept
	return err
}

// isParkedUnchanged reports whether the original file is parked just as it is wanted. Moving it back then changes
// nothing at its other names, so they need not be found.
func (f fileFinder) isParkedUnchanged(file *wantedFile) bool {
	parked := f.saved.parked[file.want.ID]
	if _, hasCopy := f.saved.copies[file.want.ID]; hasCopy || len(parked) == 0 {
		return false
	}
	s, _ := f.tree.stat(parked[0])
	return s.sameAttributes(file.want)
}

// pathOfOriginal returns a path that leads to the original file now, or "".
func (f fileFinder) pathOfOriginal(file *wantedFile) string {
	id := file.want.ID
	switch {
	case file.kept != nil:
		return file.kept.path
	case len(f.saved.parked[id]) > 0:
		return f.saved.parked[id][0]
	case len(f.touched[id]) > 0:
		return f.touched[id][0].path
	default:
		return ""
	}
}

// keepEqualFile sets file.kept if a wanted path leads to another file with the right content, as it does after an
// earlier undo. That file must have no names besides the wanted paths, and must not be wanted elsewhere.
func (f fileFinder) keepEqualFile(file *wantedFile) {
	for _, s := range file.steps {
		if !s.have.isFile() || s.have.Size != file.want.Size {
			continue
		}
		names := f.touched[s.have.ID]
		hasUnwantedName := slices.ContainsFunc(names, func(name *step) bool { return name.file != file })
		hasUntouchedName := int(s.have.Links) != len(names)
		wantedAs := f.wanted[s.have.ID]
		isWantedElsewhere := wantedAs != nil && wantedAs != file
		if hasUnwantedName || hasUntouchedName || isWantedElsewhere {
			continue
		}
		if f.tree.sameContent(s.path, file.contentPath) {
			file.kept = s
			return
		}
	}
}

// updateKeptFile sets the actions of the paths that lead to the kept file already.
func (f fileFinder) updateKeptFile(file *wantedFile) {
	keptAction := leave
	if file.needsRewrite || !file.kept.have.sameAttributes(file.want) {
		keptAction = update
	}
	for _, s := range file.steps {
		if s.have.isFile() && s.have.ID == file.kept.have.ID {
			s.action = keptAction
		}
	}
	// The loop above has missed the kept path if that path is a hard link that was not selected.
	if keptAction == update {
		file.kept.want = file.want
		file.kept.action = update
		file.kept.file = file
	}
}

// sameContent reports whether two regular files can both be read, and have the same content.
func (t *tree) sameContent(pathA, pathB string) bool { return t.compare(pathA, pathB, bytes.Equal) }

// startsWith reports whether the content of one regular file starts with the content of another.
func (t *tree) startsWith(path, prefixPath string) bool {
	return t.compare(path, prefixPath, bytes.HasPrefix)
}

// compare reads two regular files side by side, a chunk at a time, until the second file ends. It reports whether both
// files could be read and the function matches returned true for every pair of chunks.
func (t *tree) compare(pathA, pathB string, matches func(a, b []byte) bool) bool {
	const chunkSize = 64 << 10
	a, err := t.openContent(pathA, os.O_RDONLY)
	if err != nil {
		return false
	}
	defer a.Close()
	b, err := t.openContent(pathB, os.O_RDONLY)
	if err != nil {
		return false
	}
	defer b.Close()

	for {
		chunkA, errA := io.ReadAll(io.LimitReader(a, chunkSize))
		chunkB, errB := io.ReadAll(io.LimitReader(b, chunkSize))
		if errA != nil || errB != nil || !matches(chunkA, chunkB) {
			return false
		}
		if len(chunkB) == 0 {
			return true
		}
	}
}
