# The stand-in's packages. Each is a copy of some of the host's programs that runs from the store alone.
host:

let
  inherit (builtins) mapAttrs;

  runCommand =
    name: attrs: script:
    derivation (
      {
        inherit name;
        inherit (host) system PATH;
        builder = "/bin/bash";
        args = [
          "-euc"
          "${script}\nexit" # Nix kills a builder that has closed its output, as most commands do before they end
        ];
      }
      // attrs
    );
  loader =
    if host.arch == "x86_64" then "/lib64/ld-linux-x86-64.so.2" else "/lib/ld-linux-aarch64.so.1";

  glibc = runCommand "glibc" { inherit loader; } ". ${./relocate.sh}; copy_c_library";
  # package NAME SCRIPT builds a package with the functions of relocate.sh.
  package = name: script: runCommand name { inherit glibc; } ". ${./relocate.sh}; ${script}";

  # For each package that has nothing but commands, the commands that the stand-in has of it.
  commands = {
    bash-interactive = "bash";
    bubblewrap = "bwrap";
    busybox = "busybox";
    coreutils = "basename cat chmod chown cp cut date df dirname echo env false head id ln ls mkdir mktemp mv nproc od printenv printf pwd readlink realpath rm rmdir sha256sum sleep sort stat stty sync tail tee test touch tr true tty uname wc yes";
    curl = "curl";
    diffutils = "cmp diff";
    findutils = "find xargs";
    git = "git";
    gnugrep = "grep";
    gnumake = "make";
    gnused = "sed";
    gnutar = "tar";
    go = "go";
    gzip = "gzip";
    hostname-hostname-debian = "hostname";
    nftables = "nft";
    nodejs = "node";
    procps = "pgrep ps";
    util-linux = "mount setsid unshare";
  };
  plain = mapAttrs (name: list: package name "add_commands ${list}") commands;

  # The real packages of the agents are made from the same releases on npm.
  agent =
    name: command:
    package name "add_npm_command ${host.agents} ${command} ${plain.nodejs}/bin/node";

  # These run on the host, and so need no copy.
  hostProgram = name: path: runCommand name { } "mkdir -p $out/bin; ln -s ${path} $out/bin";

  # The tests' binary imitates a hypervisor, unless host.json names the real program.
  fakeHypervisor =
    name:
    runCommand name { } ''
      mkdir -p $out/bin
      cp ${host.testBinary} $out/fake
      printf '#!/bin/sh\nVIVARIUM_TEST_INSIDE=hypervisor exec %s "$@"\n' "$out/fake ${name} ${host.qemu} ${host.accel}" >$out/bin/${name}
      chmod +x $out/bin/${name}
    '';
  hypervisor = name: if host ? ${name} then hostProgram name host.${name} else fakeHypervisor name;
in
plain
// {
  inherit glibc host runCommand;
  writeText = name: text: runCommand name { inherit text; } ''printf %s "$text" > $out'';
  closureInfo =
    { rootPaths }:
    runCommand "closure-info" {
      exportReferencesGraph = [ "graph" ] ++ rootPaths;
    } "mkdir $out; grep ^/ graph | sort -u > $out/store-paths";
  lib.getBin = package: package;
  stdenv = {
    hostPlatform = {
      qemuArch = host.arch;
      libDir = baseNameOf (dirOf loader);
    };
    cc.bintools.dynamicLinker = loader;
  };

  bash-interactive = package "bash-interactive" "add_commands bash; ln -s bash $out/bin/sh";
  coreutils-full = plain.coreutils;
  # On NixOS, modprobe looks for modules in the booted system.
  kmod = package "kmod" ''
    add_program "$(command -v modprobe)" libexec/modprobe
    mkdir $out/bin
    printf '#!/bin/sh\nexec %s -d /run/booted-system/kernel-modules "$@"\n' $out/libexec/modprobe >$out/bin/modprobe
    chmod +x $out/bin/modprobe
  '';
  nix = package "nix" "add_commands nix; ln -s nix $out/bin/nix-store; ln -s nix $out/bin/nix-daemon";
  # The real nix-ld gives a foreign program its libraries. This is only the loader, which finds none.
  nix-ld = runCommand "nix-ld" { } "mkdir -p $out/libexec; ln -s ${glibc}/lib/ld.so $out/libexec/nix-ld";
  systemd = package "systemd" "add_systemd";

  claude-code = agent "claude-code" "claude";
  codex = agent "codex" "codex";
  gemini-cli = agent "gemini-cli" "gemini";

  hello = runCommand "hello" { } ''
    mkdir -p $out/bin
    printf '#!/bin/sh\necho hello from Nix\n' > $out/bin/hello
    chmod +x $out/bin/hello
  '';
  broken = runCommand "broken" { } "echo this package does not build; exit 1";

  qemu_kvm = hostProgram "qemu" host.qemu;
  cloud-hypervisor = hypervisor "cloud-hypervisor";
  firecracker = hypervisor "firecracker";
  e2fsprogs = hostProgram "e2fsprogs" host.mkfs;
}
