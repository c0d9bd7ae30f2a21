package supervisor

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// ask is the command with which a task asks the user a question. It takes the question from args, or from standard
// input if there are no args, and prints the answer. With the single argument --mcp, it connects its standard streams
// to the host's MCP server instead.
func ask(args []string) error {
	token := os.Getenv(proto.AskVariable)
	if token == "" {
		return errors.New("only a task can ask a question")
	}

	path := "/ask"
	question := strings.Join(args, " ")
	isMCP := question == "--mcp"
	switch {
	case isMCP:
		path = "/mcp"
		question = ""
	case len(args) == 0:
		input, _ := io.ReadAll(os.Stdin)
		question = string(input)
	}

	conn, err := net.Dial("tcp", proto.GatewayAddress)
	if err != nil {
		return err
	}
	defer conn.Close()
	answer, err := post(conn, path, token, question)
	if err != nil {
		return err
	}

	if isMCP { // After the response's headers, the connection carries MCP messages in both directions.
		go func() {
			_, _ = io.Copy(conn, os.Stdin)
			_ = conn.(*net.TCPConn).CloseWrite()
		}()
	}
	_, err = io.Copy(os.Stdout, answer)
	return err
}

// post sends an HTTP request on conn, and returns the body of a successful response. The body of any other response
// becomes the error. post speaks HTTP itself, because importing net/http would make the supervisor's binary larger.
func post(conn io.ReadWriter, path, token, body string) (io.Reader, error) {
	const format = "POST %s HTTP/1.0\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s"
	if _, err := fmt.Fprintf(conn, format, path, token, len(body), body); err != nil {
		return nil, err
	}

	response := bufio.NewReader(conn)
	statusLine, err := response.ReadString('\n')
	line := statusLine
	for err == nil && line != "\r\n" { // Skip the headers.
		line, err = response.ReadString('\n')
	}
	if err != nil {
		return nil, errors.New("the task ended before it had an answer")
	}

	if !strings.Contains(statusLine, " 200 ") {
		message, _ := io.ReadAll(response)
		return nil, errors.New(strings.TrimSpace(string(message)))
	}
	return response, nil
}
