# Builds a real NixOS guest from nixlib, and boots it with the real vivarium.
{
  microvm,
  nixpkgs,
  pkgs,
  system,
  vivarium,
  workerModule,
}:

let
  sandbox = import ../nixlib/outputs.nix {
    inherit microvm nixpkgs;
    guestSystems.${system} = system;
    backend = [ ../nixlib/qemu.nix ];
    module =
      { pkgs, ... }:
      {
        imports = [ ../nixlib/guest.nix ];
        networking.hostName = "check";
        microvm.hypervisor = "qemu";
        environment.systemPackages = [ pkgs.hello ];
      };
  };
  guest = sandbox.packages.${system}.boot;

  # A build cannot run Nix, so this answers `nix build` with the guest above.
  prebuiltNix = pkgs.writeShellScriptBin "nix" ''
    while [ $# -gt 0 ] && [ "$1" != --out-link ]; do shift; done
    ln -s ${guest} "$2"
  '';
in
{
  inherit guest vivarium;

  worker =
    (nixpkgs.lib.nixosSystem {
      modules = [
        workerModule
        {
          nixpkgs.hostPlatform = system;
          boot.isContainer = true;
          system.stateVersion = "26.05";
          services.vivarium-worker = {
            enable = true;
            address = "temporal.example.com:7233";
            remotes = [ "git@example.com:acme/*" ];
            labels = [ "large" ];
          };
        }
      ];
    }).config.system.build.toplevel;

  boot =
    pkgs.runCommand "vivarium-boots-nixos"
      {
        nativeBuildInputs = [
          prebuiltNix
          vivarium
        ];
        requiredSystemFeatures = [ "kvm" ];
      }
      ''
        export HOME=$TMPDIR/home
        mkdir "$HOME" project
        cd project
        cat > vivarium.hcl <<EOF
        sandbox "check" {
          image  = "nixos"
          memory = "1GiB"
          tools  = ["hello"]
        }
        EOF
        vivarium run -- sh -c 'hello > greeting'
        grep Hello greeting > $out
      '';
}
