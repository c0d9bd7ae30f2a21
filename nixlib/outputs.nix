# Turns one sandbox's NixOS module into a flake's outputs.
{
  nixpkgs,
  microvm,
  # For each system that can run the guest, the system of the guest.
  guestSystems,
  module,
}:

let
  guests = builtins.mapAttrs (
    hostSystem: guestSystem:
    nixpkgs.lib.nixosSystem {
      modules = [
        microvm.nixosModules.microvm
        module
        { nixpkgs.hostPlatform = guestSystem; }
        (
          if hostSystem == guestSystem then
            { }
          else
            { microvm.vmHostPackages = nixpkgs.legacyPackages.${hostSystem}; }
        )
      ];
    }
  ) guestSystems;
in
{
  nixosConfigurations = guests;

  packages = builtins.mapAttrs (_: guest: {
    # microvm.nix's own launcher.
    default = guest.config.microvm.declaredRunner;
    # What `vivarium apply` boots.
    boot = guest.config.system.build.vivariumBoot;
  }) guests;
}
