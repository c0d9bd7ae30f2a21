# What vivarium needs to start this guest on cloud-hypervisor or Firecracker.
{ config, ... }:

let
  inherit (config) microvm;
in
{
  # The control channel is vsock, and the guest's network is a tunnel through that channel.
  boot.kernelModules = [
    "tun"
    "vmw_vsock_virtio_transport"
  ];

  system.build.vivariumBoot = {
    kernel = "${microvm.kernel}/${config.system.boot.loader.kernelFile}";
    initrd = "${microvm.initrdPath}";
    cmdline = toString microvm.kernelParams;
    storeDisk = "${microvm.storeDisk}";
    hypervisor = "${microvm.${microvm.hypervisor}.package}/bin/${microvm.hypervisor}";
    mkfs = "${microvm.vmHostPackages.e2fsprogs}/bin/mkfs.ext4";
  };
}
