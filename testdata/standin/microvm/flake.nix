# Stands in for microvm.nix: the options that vivarium's modules read, for a guest
# made of the host's own kernel and systemd.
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
        guest = pkgs.buildGuest config;
      in
      {
        system.boot.loader.kernelFile = "bzImage";
        microvm = {
          kernel = guest;
          initrdPath = "${guest}/initrd";
          storeDisk = "${guest}/store.erofs";
          kernelParams = [
            "8250.nr_uarts=1"
            "systemd.unit=multi-user.target"
          ];
          vmHostPackages = pkgs;
          declaredRunner = guest;
        };
      };
  };
}
