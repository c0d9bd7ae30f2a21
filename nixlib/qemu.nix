# What vivarium needs to start this guest on QEMU.
{ config, pkgs, ... }:

let
  inherit (config) microvm;
  host = microvm.vmHostPackages;
in
{
  system.build.vivariumBoot = {
    kernel = "${microvm.kernel}/${config.system.boot.loader.kernelFile}";
    initrd = "${microvm.initrdPath}";
    cmdline = toString microvm.kernelParams;
    storeDisk = "${microvm.storeDisk}";
    qemu = "${host.qemu_kvm}/bin/qemu-system-${pkgs.stdenv.hostPlatform.qemuArch}";
    mkfs = "${host.e2fsprogs}/bin/mkfs.ext4";
  };
}
