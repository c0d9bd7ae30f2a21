package config

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sort"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
)

const (
	maxFileSize = 1 << 20
	// maxDepth limits the nesting of blocks, brackets and values.
	maxDepth = 64
	// maxChain limits the number of operators in a row, as in a+b+c, because each one deepens the syntax tree. It also
	// limits the length of a chain of locals that refer to one another.
	maxChain = 1000
)

// A source is one configuration file, with its text converted to UTF-8.
type source struct {
	name string
	text []byte
	body *hclsyntax.Body
}

// readFile reads a regular file, and refuses a symbolic link that leads out of its directory. It stops one byte after
// maxFileSize, so that the caller can tell if the file is too large.
func readFile(path string) ([]byte, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}

	// A symbolic link in a cloned repository could pull in the secrets of another project, or make `vivarium fmt` rewrite
	// a file elsewhere. Stat has just followed the same links, so the errors of EvalSymlinks are ignored.
	dir, _ := filepath.EvalSymlinks(filepath.Dir(path))
	target, _ := filepath.EvalSymlinks(path)
	if !strings.HasPrefix(target, strings.TrimSuffix(dir, "/")+"/") {
		return nil, hint.Wrap(fmt.Errorf("%s is a link that leads out of its directory", path), "put the file itself there")
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}

	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, maxFileSize+1))
}

// parse parses the content of a file. If the file is too large or has syntax errors, it reports them and returns nil.
func (r *report) parse(name string, raw []byte) *source {
	if len(raw) > maxFileSize {
		r.add(hcl.Range{}, "File too large", name+" is over 1 MiB. Check that it is the right file, and keep data out of it.")
		return nil
	}
	src := &source{name: name, text: textfile.Decode(raw)}
	r.sources[name] = src

	tokens, _ := hclsyntax.LexConfig(src.text, name, hcl.InitialPos) // The parser reports the lexer's errors again.
	if !r.checkNesting(tokens) {
		return nil
	}

	src.text = replaceNoBreakSpaces(src.text, tokens)
	file, diags := hclsyntax.ParseConfig(src.text, name, hcl.InitialPos)
	src.body, _ = file.Body.(*hclsyntax.Body)
	if len(diags) > 0 {
		r.addAll(diags)
		return nil
	}
	return src
}

// replaceNoBreakSpaces turns the no-break spaces that come with text copied from a web page into ordinary spaces.
// No-break spaces inside strings are kept.
func replaceNoBreakSpaces(src []byte, tokens hclsyntax.Tokens) []byte {
	var clean []byte
	copiedUntil := 0
	for _, token := range tokens {
		if token.Type == hclsyntax.TokenInvalid && string(token.Bytes) == "\u00a0" {
			clean = append(clean, src[copiedUntil:token.Range.Start.Byte]...)
			clean = append(clean, ' ')
			copiedUntil = token.Range.End.Byte
		}
	}
	return append(clean, src[copiedUntil:]...)
}

// hugeExponent matches an exponent of four or more digits, as in 1e1000.
var hugeExponent = lazy.Regexp(`[eE][-+]?\d{4}`)

// checkNesting reports input that would make HCL's recursive parser go too deep or take too long.
// It returns true if the tokens are safe to parse.
func (r *report) checkNesting(tokens hclsyntax.Tokens) bool {
	// chains has an entry for each open level of nesting: the number of operators in a row at that level.
	chains := []int{0}
	push := func() { chains = append(chains, 0) }
	pop := func() { chains = chains[:max(1, len(chains)-1)] }
	for i, token := range tokens {
		top := len(chains) - 1
		switch token.Type {
		case hclsyntax.TokenOBrack:
			// "[" opens a level, and also counts as an operator because it may be an index. In a[i][j][k], each index
			// wraps the expression before it, so the syntax tree gets deeper although the brackets do not nest.
			chains[top]++
			push()
		case hclsyntax.TokenOBrace, hclsyntax.TokenOParen, hclsyntax.TokenTemplateInterp:
			push()
		case hclsyntax.TokenTemplateControl:
			// Every "%{" opens a level, and its "}" closes one. "if" and "for" open a second level, which stays open
			// for their body. "endif" and "endfor" close one extra level, which balances that second push.
			push()
			switch string(tokens[i+1].Bytes) { // The index is valid, because the last token is always the end of the file.
			case "if", "for":
				push()
			case "endif", "endfor":
				pop()
			}
		case hclsyntax.TokenCBrace, hclsyntax.TokenCBrack, hclsyntax.TokenCParen, hclsyntax.TokenTemplateSeqEnd:
			pop()
		case hclsyntax.TokenNumberLit:
			if hugeExponent().Match(token.Bytes) {
				r.add(token.Range, "Expression too costly", "Use a number with a smaller exponent.")
				return false
			}
		case hclsyntax.TokenComma, hclsyntax.TokenEqual: // A new expression starts.
			chains[top] = 0
		case hclsyntax.TokenBang, hclsyntax.TokenMinus, hclsyntax.TokenPlus, hclsyntax.TokenStar, hclsyntax.TokenSlash,
			hclsyntax.TokenPercent, hclsyntax.TokenAnd, hclsyntax.TokenOr, hclsyntax.TokenQuestion, hclsyntax.TokenDot,
			hclsyntax.TokenEqualOp, hclsyntax.TokenNotEqual, hclsyntax.TokenLessThan, hclsyntax.TokenLessThanEq,
			hclsyntax.TokenGreaterThan, hclsyntax.TokenGreaterThanEq:
			chains[top]++
		default:
		}
		if len(chains)-1 > maxDepth {
			r.add(token.Range, "Nested too deeply",
				fmt.Sprintf("Blocks and brackets nest at most %d deep. Name the inner parts in a locals block.", maxDepth))
			return false
		}
		if chains[len(chains)-1] > maxChain {
			r.add(token.Range, "Expression too long",
				fmt.Sprintf("An expression has at most %d operators in a row. Name its parts in a locals block.", maxChain))
			return false
		}
	}
	return true
}

// lineAt returns the line of text that contains pos, shortened if it is long.
func (s *source) lineAt(pos hcl.Pos) string {
	const maxSnippetLength = 240
	// An error at the end of the file is shown on the last line. The text always ends in a line feed, so it is not empty.
	at := min(pos.Byte, len(s.text)-1)
	start := bytes.LastIndexByte(s.text[:at], '\n') + 1
	line, _, _ := bytes.Cut(s.text[start:min(len(s.text), start+maxSnippetLength+1)], []byte("\n"))
	return shorten(string(line), maxSnippetLength)
}

// blockAt returns the header of the top-level block that contains pos, or "" if pos is outside every block.
func (s *source) blockAt(pos hcl.Pos) string {
	if s.body == nil {
		return ""
	}
	blocks := s.body.Blocks
	i := sort.Search(len(blocks), func(i int) bool { return blocks[i].Range().End.Byte > pos.Byte })
	if i == len(blocks) || blocks[i].Range().Start.Byte > pos.Byte {
		return ""
	}
	return shorten(header(blocks[i]), 2*maxNameLength)
}

// header returns the words that open a block, such as `sandbox "dev"`.
func header(b *hclsyntax.Block) string {
	words := b.Type
	for _, label := range b.Labels {
		words += " " + strconv.Quote(label)
	}
	return words
}

// Format reads the file at path, and returns its current content and its canonical form, which is UTF-8 with Unix
// line endings and HCL's standard alignment. Format does not change the file. If the file has syntax errors, the
// error is an [*Error].
func Format(path string) (current, canonical []byte, err error) {
	current, err = readFile(path)
	if err != nil {
		return nil, nil, err
	}

	r := report{sources: map[string]*source{}}
	parsed := r.parse(filepath.Base(path), current)
	if parsed == nil {
		return nil, nil, newError(r.found)
	}
	return current, hclwrite.Format(parsed.text), nil
}
