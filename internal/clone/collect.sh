#!/bin/sh
# Runs in the guest. It describes the repository at $1, and changes none of its refs,
# files or index. With $2, a pack follows, of all that the host does not have already.
# $3 is a commit that the host has.
set -eu
if ! cd "$1" 2>/dev/null || [ ! -e .git ]; then
	printf 'gone\n\n'
	exit
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export GIT_DIR="$PWD/.git" GIT_WORK_TREE="$PWD" GIT_INDEX_FILE="$scratch/index"
if [ -f .git/index ]; then
	cp -p .git/index "$GIT_INDEX_FILE"
elif [ -f .git ]; then
	git read-tree HEAD
fi

# Git would record only the commit of a repository made in here. One entry below it,
# which `add` then finds missing, makes git take its files instead.
while git ls-files -z --others --exclude-standard | grep -z '/$' >"$scratch/nested"; do
	empty=$(git hash-object -w --stdin </dev/null)
	sed -z "s|.*|100644 $empty\t&.vivarium|" "$scratch/nested" | git update-index -z --index-info
	if cmp -s "$scratch/nested" "$scratch/before"; then break; fi
	mv "$scratch/nested" "$scratch/before"
done
git add --all
tree=$(git write-tree)
head=$(git rev-parse --quiet --verify HEAD || true)
{
	echo "$tree tree"
	if [ -n "$head" ]; then echo "$head HEAD"; fi
	git for-each-ref ${head:+"--no-merged=$head"} --format='%(objectname) %(refname)' refs/heads refs/stash
} >"$scratch/refs"
cat "$scratch/refs"
echo

if [ -n "$2" ]; then
	{
		cut -d ' ' -f 1 "$scratch/refs"
		if [ -n "$3" ]; then echo "^$3"; fi
	} | git pack-objects --quiet --revs --local --stdout
fi
