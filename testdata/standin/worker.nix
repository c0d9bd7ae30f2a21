# Evaluates the worker's module to its service. A file stands for its text, and a command for its words.
let
  module = import ../../nix/worker.nix { packages.here.default = "/vivarium"; } {
    config.services.vivarium-worker = defaults // {
      enable = true;
      address = "temporal.test:7233";
      remotes = [ "/srv/*" ];
      grants = [ "kernel gvisor" ];
      labels = [ "large" ];
    };
    lib = {
      mkOption = option: option;
      mkIf = holds: value: if holds then value else { };
      optional = holds: value: if holds then [ value ] else [ ];
      concatLines = lines: builtins.concatStringsSep "" (map (line: line + "\n") lines);
    };
    pkgs = {
      stdenv.hostPlatform.system = "here";
      writeText = _: text: text;
    };
    utils.escapeSystemdExecArgs = words: words;
  };
  defaults = builtins.mapAttrs (_: option: option.default) module.options.services.vivarium-worker;
in
{
  inherit (module.config.systemd.services.vivarium-worker) environment serviceConfig;
}
