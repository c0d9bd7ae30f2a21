# Stands in for microvm.nix: the options that vivarium's modules read, for the guest
# that the stand-in for nixpkgs builds.
{
  inputs.nixpkgs.url = "github:NixOS/nixpkgs";
  inputs.spectrum = {
    url = "github:example/never-fetched";
    flake = false;
  };

  outputs = inputs: {
    nixosModules.microvm =
      { config, pkgs, ... }:
      let
        inherit (config.system.build.standIn) guest kernelParams;
      in
      {
        system.boot.loader.kernelFile = "bzImage";
        microvm = {
          kernel = guest;
          initrdPath = "${guest}/initrd";
          storeDisk = "${guest}/store.erofs";
          inherit kernelParams;
          vmHostPackages = pkgs;
          cloud-hypervisor.package = pkgs.cloud-hypervisor;
          firecracker.package = pkgs.firecracker;
        };
      };
  };
}
