# The `boot` output: one JSON file that names everything vivarium needs to start
# this guest on QEMU, and keeps it all from the garbage collector.
{ config, pkgs, ... }:

let
  inherit (config) microvm;
  host = microvm.vmHostPackages;
  system = "/run/current-system/sw";
in
{
  system.build.vivariumBoot = pkgs.writeText "vivarium-boot.json" (
    builtins.toJSON {
      version = 1;
      kernel = "${microvm.kernel}/${config.system.boot.loader.kernelFile}";
      initrd = "${microvm.initrdPath}";
      cmdline = toString microvm.kernelParams;
      storeDisk = "${microvm.storeDisk}";
      qemu = "${host.qemu_kvm}/bin/qemu-system-${pkgs.stdenv.hostPlatform.qemuArch}";
      mkfs = "${host.e2fsprogs}/bin/mkfs.ext4";
      # What a login shell would set, for commands that start without one.
      env = {
        PATH = "/run/wrappers/bin:${system}/bin";
        EDITOR = "nano";
        LOCALE_ARCHIVE = "${system}/lib/locale/locale-archive";
        NIX_LD = "${system}/share/nix-ld/lib/ld.so";
        NIX_LD_LIBRARY_PATH = "${system}/share/nix-ld/lib";
        TERMINFO_DIRS = "${system}/share/terminfo";
        TZDIR = "/etc/zoneinfo";
        # Keeps a shell from replacing PATH and the sandbox's `env` with defaults.
        __NIXOS_SET_ENVIRONMENT_DONE = "1";
      };
    }
  );
}
