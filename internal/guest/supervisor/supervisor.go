// Package supervisor owns the process that controls a guest from the inside. The supervisor is PID 1 in a container,
// and in a VM that boots the image "host" or a container image. In a VM that boots NixOS, it is a systemd service. It
// boots without any configuration, and then does what the host asks over the control channel.
//
// Nothing in this package protects the host, because root in the guest can replace all of it.
package supervisor

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/fileops"
	"github.com/vivarium-sandbox/vivarium/internal/guest/hiddendir"
	"github.com/vivarium-sandbox/vivarium/internal/guest/jail"
	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

type supervisor struct {
	// isPID1 is false when the supervisor is a service of NixOS.
	isPID1     bool
	launcher   *pid1.Launcher
	jails      *jail.Manager
	modules    *moduleLoader
	hiddenDirs *hiddendir.Manager
	session    *proto.Session
	gateway    net.Listener
	// tap is the network interface of a guest whose frames travel over the control channel, and nil in other guests.
	tap *os.File
	// networkIsUp is true once the network interface has been configured. If that happened before the snapshot, the
	// interface is a [proto.FilteredLink], which is also the link that the host asks for later.
	networkIsUp bool
	// image is nil except in a container that has a container image.
	image *imageTree
	// fileRelayPID is the process that serves the host's files in a guest without virtiofs, and 0 in other guests.
	fileRelayPID int
	// markStopping cancels the context launcher.Stopping, at the start of a shutdown.
	markStopping context.CancelFunc
	// watchdog fires when the host's heartbeats stop.
	watchdog *time.Timer
}

// Run runs this process as the supervisor, which serves the host until the guest ends. If the arguments name one of the
// binary's other roles, such as the SFTP server, Run plays that role instead.
func Run() error {
	// The binary is started through the #! line of a script, so os.Args[1] is the script's path, and any role is in
	// os.Args[2].
	if len(os.Args) < 3 {
		return runSupervisor()
	}
	role := os.Args[2]
	switch {
	case role == proto.SFTPArgument:
		return serveSFTP()
	case strings.HasPrefix(role, proto.AgentArgument):
		return relaySSHAgent(strings.TrimPrefix(role, proto.AgentArgument))
	case role == proto.AskArgument:
		return ask(os.Args[3:])
	case role == proto.ACPArgument:
		return promptOverACP(os.Args[3:])
	case role == proto.FilesArgument && len(os.Args) == 4:
		return fileops.Run(os.Args[3], os.Stdin, os.Stdout)
	case role == fileRelayArgument:
		return relayFiles()
	case role == jail.InitArgument:
		return jail.RunInit()
	default: // For example, proto.ContainerArgument is not a role.
		return runSupervisor()
	}
}

// runSupervisor boots the guest as far as it can without the host, and then serves the host's requests. The boot
// continues in [supervisor.setUp].
func runSupervisor() error {
	// Run by mistake on a host, the supervisor would mount over the host's directories and power it off. Only a guest has
	// this script.
	if _, err := os.Stat(proto.BinDir + "/start"); err != nil {
		return errors.New("this binary runs inside a sandbox; the command to use is `vivarium`")
	}

	s := newSupervisor()
	if err := s.prepareProcess(); err != nil {
		return err
	}

	s.modules = startLoadingModules()
	if !pid1.InContainer {
		if err := s.prepareVM(); err != nil {
			return err
		}
	}
	channel, err := s.greetHost()
	if err != nil {
		return err
	}
	s.session, err = proto.GuestSession(channel)
	if err != nil {
		return err
	}
	return pid1.ServeRequests(s.session, s.handle)
}

// greetHost opens the control channel, and sends the greeting.
func (s *supervisor) greetHost() (io.ReadWriteCloser, error) {
	if hasKernelFlag(proto.VsockFlag) {
		return greetOverVsock(proto.VsockPort)
	}
	channel, err := openChannel()
	if err != nil {
		return nil, err
	}
	if hasKernelFlag(proto.SettleFlag) {
		if err := s.prepareForSnapshot(); err != nil {
			return nil, err
		}
	}
	_, err = io.WriteString(channel, proto.Greeting)
	return channel, err
}

// prepareForSnapshot does the slow steps that are the same in every guest that starts from a snapshot.
func (s *supervisor) prepareForSnapshot() error {
	// Errors are ignored here, because setUp waits for the modules again and reports any failure to the host.
	_ = s.modules.root.Wait()
	_ = s.modules.rest.Wait()

	if !s.isPID1 { // On NixOS, udev may not have loaded the interface's driver yet, so setUp configures the interface.
		return nil
	}
	if hasNetwork := len(virtioInterfaces()) > 0; !hasNetwork {
		return nil
	}
	// The link is a filtered link, because a guest on a bridge never starts from a snapshot.
	// It is safe to bring the link up before setUp loads the firewall, because no command runs until then.
	return s.configureNetwork(proto.FilteredLink())
}

func newSupervisor() *supervisor {
	stopping, markStopping := context.WithCancel(context.Background())
	launcher := &pid1.Launcher{Reaper: pid1.NewReaper(), Account: proto.DefaultAccount(), Stopping: stopping}
	return &supervisor{
		isPID1:       os.Getpid() == 1,
		launcher:     launcher,
		jails:        jail.NewManager(launcher),
		hiddenDirs:   hiddendir.NewManager(launcher),
		markStopping: markStopping,
		watchdog:     newWatchdog(),
	}
}

// prepareProcess does the first step of the boot, which depends on what started the supervisor.
func (s *supervisor) prepareProcess() error {
	switch {
	case pid1.InContainer:
		log.SetOutput(os.Stdout) // Standard output is the console. Standard error is for Podman's own errors.
		return fds.CloseInheritedOnExec()
	case s.isPID1:
		return mountKernelFileSystems()
	default: // The supervisor is a service of NixOS.
		s.exitWhenSystemdStops()
		return nil
	}
}

// handle serves one stream from the host. A stream carries any number of heartbeats, or one request of another kind.
func (s *supervisor) handle(conn *proto.Conn) error {
	for {
		var request proto.Request
		if err := conn.ReceiveMessage(&request); err != nil {
			return err
		}

		switch {
		case request.Setup != nil:
			return reply(conn, s.setUp(request.Setup))
		case request.Change != nil:
			return reply(conn, s.change(request.Change))
		case request.Exec != nil && request.Exec.Jail != "":
			return s.jails.Exec(conn, request)
		case request.Exec != nil:
			return s.launcher.ServeExec(conn, request.Exec)
		case request.OpenJail != nil:
			return reply(conn, s.jails.Open(request.OpenJail))
		case request.StopJail != nil:
			return conn.SendMessage(s.jails.Stop(request.StopJail))
		case request.Dial != 0:
			return serveDial(conn, request.DialHost, request.Dial)
		case request.ReplayEvents:
			return reply(conn, errors.Join(replayEvents(), s.hiddenDirs.Remount()))
		case request.HiddenDirs != nil:
			return reply(conn, s.hiddenDirs.Start(request.HiddenDirs))
		case request.FreezeDisk:
			return reply(conn, freezeDisk())
		case request.ListSockets:
			return conn.SendMessage(proto.Reply{Sockets: listSockets()})
		case request.Frames:
			return s.relayFrames(conn)
		case request.MountFiles:
			return reply(conn, mountFiles())
		case request.EndPrograms, request.SyncShares:
			if request.EndPrograms {
				s.terminateProcesses()
			}
			if request.SyncShares {
				syncShares()
			}
			return reply(conn, nil)
		case request.Shutdown:
			s.terminateProcesses()
			syncAll()
			return reply(conn, nil)
		case !request.Heartbeat.IsZero(): // This is the only case that goes on to read another request.
			if err := s.answerHeartbeat(conn, request.Heartbeat); err != nil {
				return err
			}
		default:
			return reply(conn, errors.New("unknown request"))
		}
	}
}

// reply tells the host the result of its request, which is nil for success.
func reply(conn *proto.Conn, result error) error {
	return conn.SendMessage(proto.ReplyTo(result))
}

// serveDial connects to a TCP port from inside the guest, and splices the connection to conn.
func serveDial(conn *proto.Conn, host string, port uint16) error {
	socket, err := dialTCP(host, port)
	if err != nil {
		return reply(conn, err)
	}
	_ = reply(conn, nil) // If conn is broken, Splice notices and closes the socket.
	conn.Splice(socket.(*net.TCPConn))
	return nil
}

// dialTCP connects to a port of the server whose name or address is host. If host is "", it tries both loopback
// addresses, because a server that is told to listen on "localhost" may bind either address.
func dialTCP(host string, port uint16) (net.Conn, error) {
	service := strconv.Itoa(int(port))
	if host != "" {
		return net.Dial("tcp", net.JoinHostPort(host, service))
	}
	socket, err := net.Dial("tcp", net.JoinHostPort("::1", service))
	if err != nil {
		return net.Dial("tcp", net.JoinHostPort("127.0.0.1", service))
	}
	return socket, nil
}
