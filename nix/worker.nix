# A NixOS module that runs a worker.
self:
{
  config,
  lib,
  pkgs,
  utils,
  ...
}:

let
  inherit (lib) mkOption types;
  cfg = config.services.vivarium-worker;
  policy = pkgs.writeText "vivarium-policy" (
    lib.concatLines (map (grant: "grant ${grant}") cfg.grants ++ map (remote: "remote ${remote}") cfg.remotes)
  );
  listOf =
    description:
    mkOption {
      type = types.listOf types.singleLineStr;
      default = [ ];
      inherit description;
    };
in
{
  options.services.vivarium-worker = {
    enable = lib.mkEnableOption "a worker of a vivarium fleet";
    package = mkOption {
      type = types.package;
      default = self.packages.${pkgs.stdenv.hostPlatform.system}.default;
      defaultText = "that of vivarium's flake";
      description = "The vivarium to run.";
    };
    address = mkOption {
      type = types.str;
      example = "temporal.example.com:7233";
      description = "Where Temporal listens.";
    };
    namespace = mkOption {
      type = types.str;
      default = "default";
      description = "The namespace of the fleet.";
    };
    environmentFile = mkOption {
      type = types.nullOr types.str;
      default = null;
      example = "/var/lib/keys/vivarium.env";
      description = "A file outside the store with the agents' keys, and TEMPORAL_API_KEY or Temporal's TLS settings.";
    };
    remotes = listOf "Patterns of the git remotes whose tasks it accepts.";
    grants = listOf "The grants that it accepts for all of those, each as a refusal gives it, without the word `grant`.";
    labels = listOf "The labels that it takes tasks for.";
    extraFlags = listOf "More flags for `vivarium worker`.";
  };

  config = lib.mkIf cfg.enable {
    assertions = [
      {
        assertion = cfg.remotes != [ ];
        message = "services.vivarium-worker.remotes is empty, so the worker would refuse every task.";
      }
    ];

    users.groups.vivarium = { };
    users.users.vivarium = {
      isSystemUser = true;
      group = "vivarium";
      extraGroups = [ "kvm" ];
      home = "/var/lib/vivarium";
    };

    systemd.services.vivarium-worker = {
      description = "vivarium worker";
      wantedBy = [ "multi-user.target" ];
      wants = [ "network-online.target" ];
      after = [ "network-online.target" ];
      path = [
        config.nix.package
        pkgs.bash
        pkgs.git
        pkgs.openssh
      ];
      environment = {
        TEMPORAL_ADDRESS = cfg.address;
        TEMPORAL_NAMESPACE = cfg.namespace;
      };
      # These are as in deploy/vivarium-worker.service, which says why.
      serviceConfig = {
        ExecStart = utils.escapeSystemdExecArgs (
          [
            "${cfg.package}/bin/vivarium-fleet"
            "worker"
            "--policy=${policy}"
          ]
          ++ map (label: "--label=${label}") cfg.labels
          ++ cfg.extraFlags
        );
        User = "vivarium";
        EnvironmentFile = lib.optional (cfg.environmentFile != null) cfg.environmentFile;
        StateDirectory = "vivarium";
        StateDirectoryMode = "0700";
        Restart = "always";
        RestartSec = 5;
        KillMode = "mixed";
        TimeoutStopSec = "1h";
        OOMPolicy = "continue";
        Delegate = "cpu memory pids";
      };
    };
  };
}
