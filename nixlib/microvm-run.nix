# What vivarium needs to start this guest through microvm-run. The names are
# relative to that script's working folder, where vivarium puts them.
{ config, ... }:

let
  host = config.microvm.vmHostPackages;
  volume = image: readOnly: {
    inherit image readOnly;
    autoCreate = false;
    mountPoint = null;
    size = 0;
  };
in
{
  microvm = {
    socket = "api.sock";
    kernelParams = [ "vivarium.channel=vsock" ];
    volumes = [
      (volume "supervisor.img" true)
      (volume "disk.img" false)
    ];
  };

  boot.kernelModules = [
    "tun"
    "vmw_vsock_virtio_transport"
    # Firecracker asks for a shutdown by pressing keys.
    "atkbd"
  ];

  system.build.vivariumBoot = {
    runner = "${config.microvm.declaredRunner}/bin/microvm-run";
    runnerPath = "${host.coreutils}/bin";
    mkfs = "${host.e2fsprogs}/bin/mkfs.ext4";
  };
}
