package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/guest/acpclient"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// promptOverACP is the command that gives the prompt on its standard input to an agent, over the Agent Client Protocol.
func promptOverACP(args []string) error {
	var launch proto.ACPLaunch
	if len(args) != 1 || json.Unmarshal([]byte(args[0]), &launch) != nil || len(launch.Command) == 0 {
		return errors.New("this command is only for vivarium's own use")
	}
	prompt, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	// This binary was started with an LD_LIBRARY_PATH of its own. Restore the original value for the agent.
	if err := os.Setenv("LD_LIBRARY_PATH", os.Getenv(proto.LibraryPathVariable)); err != nil {
		return err
	}

	slog.SetLogLoggerLevel(slog.LevelWarn) // At a lower level, the ACP SDK would log even the normal end of a connection.
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	return acpclient.Run(ctx, launch, string(prompt), os.Stdout)
}
