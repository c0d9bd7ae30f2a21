{
  description = "Hand a repository to coding agents, in microVMs that a checked-in file declares";

  # The same revisions as in generated flakes, so that the checks test what users boot.
  inputs = {
    nixpkgs.url = "github:NixOS/nixpkgs/643809054d65fdd466a63e3155b8c498cb483c04";
    microvm = {
      url = "github:microvm-nix/microvm.nix/71beea0076cd46dafcee97a5a2e7d00cbba5bd2f";
      inputs.nixpkgs.follows = "nixpkgs";
      inputs.spectrum.follows = "";
    };
  };

  outputs =
    {
      self,
      nixpkgs,
      microvm,
    }:
    let
      forEach =
        systems: f: nixpkgs.lib.genAttrs systems (system: f system nixpkgs.legacyPackages.${system});
      linux = [
        "aarch64-linux"
        "x86_64-linux"
      ];
      forLinux = forEach linux;
      # On macOS the command checks and generates, and runs no sandbox.
      forEachSystem = forEach (linux ++ [ "aarch64-darwin" ]);
    in
    {
      packages = forEachSystem (
        _: pkgs: {
          default = pkgs.callPackage ./nix/package.nix { version = self.shortRev or "dirty"; };
        }
      );

      nixosModules.worker = import ./nix/worker.nix self;

      apps = forEachSystem (
        system: _: {
          default = {
            type = "app";
            program = "${self.packages.${system}.default}/bin/vivarium";
            meta.description = "The vivarium command";
          };
        }
      );

      devShells = forLinux (
        _: pkgs: {
          default = pkgs.mkShell {
            packages = with pkgs; [
              e2fsprogs
              go
              golangci-lint
              gopls
              kmod
              nftables
              qemu_kvm
              shellcheck
            ];
          };
        }
      );

      checks = forLinux (
        system: pkgs:
        import ./nix/checks.nix {
          inherit
            microvm
            nixpkgs
            pkgs
            system
            ;
          workerModule = self.nixosModules.worker;
          vivarium = self.packages.${system}.default;
        }
      );
    };
}
