package e2b

import (
	"context"
	"encoding/json"
	"net/http"
	"time"

	"connectrpc.com/connect"
)

// This file routes the procedures (RPCs) of envd, the daemon that E2B runs in each of its sandboxes. vivarium runs no
// envd, and answers those calls itself, on the host. Their messages are defined as Protocol Buffers, but the SDKs send
// only the JSON encoding, so plain structs are enough. Each alternative of a "oneof" is a pointer field.

const (
	healthPath = "/health"
	// keepAliveInterval is how often a quiet stream gets a message, so that no client takes it for dead.
	keepAliveInterval = 30 * time.Second
)

func routeEnvd() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+healthPath, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	mux.Handle("GET "+filesPath, handler(download))
	mux.Handle("POST "+filesPath, handler(upload))
	mux.Handle("/", handler(refuseUnknownCall))

	const process, filesystem = "/process.Process/", "/filesystem.Filesystem/"
	handleStream(mux, process+"Start", startProcess)
	handleStream(mux, process+"Connect", connectToProcess)
	handleUnary(mux, process+"List", listProcesses)
	handleUnary(mux, process+"Update", resizeTerminal)
	handleUnary(mux, process+"SendInput", sendInput)
	handleUnary(mux, process+"SendSignal", sendSignal)
	handleUnary(mux, process+"CloseStdin", closeStdin)
	mux.Handle(process+"StreamInput", connect.NewClientStreamHandler(process+"StreamInput", streamInput, options()))

	handleUnary(mux, filesystem+"Stat", stat)
	handleUnary(mux, filesystem+"MakeDir", makeDir)
	handleUnary(mux, filesystem+"Move", move)
	handleUnary(mux, filesystem+"Remove", remove)
	handleUnary(mux, filesystem+"ListDir", listDir)
	handleStream(mux, filesystem+"WatchDir", watchDir)
	handleUnary(mux, filesystem+"CreateWatcher", createWatcher)
	handleUnary(mux, filesystem+"GetWatcherEvents", getWatcherEvents)
	handleUnary(mux, filesystem+"RemoveWatcher", removeWatcher)
	return mux
}

func refuseUnknownCall(_ http.ResponseWriter, r *http.Request) error {
	return unsupported(r.Method+" "+r.URL.Path, "run a command in the sandbox instead")
}

// A call is one request of a procedure.
type call struct {
	*session
	// user is the guest's user that the client asks for, or "".
	user string
}

// empty is a message without fields.
type empty struct{}

func handleUnary[In, Out any](mux *http.ServeMux, procedure string, do func(context.Context, call, *In) (*Out, error)) {
	serve := func(ctx context.Context, request *connect.Request[In]) (*connect.Response[Out], error) {
		out, err := do(ctx, call{sessionOf(ctx), userOf(request.Header())}, request.Msg)
		if err != nil {
			return nil, connectError(err)
		}
		return connect.NewResponse(out), nil
	}
	mux.Handle(procedure, connect.NewUnaryHandler(procedure, serve, options()))
}

// A streamFunc carries out a procedure that answers with a stream of messages.
type streamFunc[In, Out any] func(ctx context.Context, c call, in *In, send func(*Out) error) error

func handleStream[In, Out any](mux *http.ServeMux, procedure string, do streamFunc[In, Out]) {
	serve := func(ctx context.Context, request *connect.Request[In], stream *connect.ServerStream[Out]) error {
		return connectError(do(ctx, call{sessionOf(ctx), userOf(request.Header())}, request.Msg, stream.Send))
	}
	mux.Handle(procedure, connect.NewServerStreamHandler(procedure, serve, options()))
}

func options() connect.HandlerOption {
	return connect.WithHandlerOptions(
		connect.WithCodec(jsonCodec("json")),
		connect.WithCodec(jsonCodec("json; charset=utf-8")),
		connect.WithReadMaxBytes(maxMessageSize),
		// A threshold this high turns compression off in practice. On loopback, it would only cost time.
		connect.WithCompressMinBytes(maxMessageSize),
	)
}

// A jsonCodec encodes plain structs. The string is the codec's name: the part of the content type that selects it.
type jsonCodec string

func (c jsonCodec) Name() string                           { return string(c) }
func (jsonCodec) Marshal(message any) ([]byte, error)      { return json.Marshal(message) }
func (jsonCodec) Unmarshal(data []byte, message any) error { return json.Unmarshal(data, message) }
