# This guest without its kernel and its services: a root of links into the store.
# vivarium runs that from the store, and `oci` packs it as an image.
{ config, pkgs, ... }:

let
  inherit (builtins)
    attrNames
    concatStringsSep
    filter
    map
    match
    ;
  inherit (config) environment;
  system = config.system.path;
  env = import ./env.nix;

  # The rest of /etc is for services.
  kept = "bashrc|inputrc|os-release|profile|protocols|services|terminfo|zoneinfo|pki/.*|ssl/.*|vivarium/.*";
  link = path: target: "mkdir -p \"$(dirname \"$out/${path}\")\"; ln -s '${target}' \"$out/${path}\"";
  etc = map (name: link "etc/${name}" environment.etc.${name}.source) (
    filter (name: match kept name != null) (attrNames environment.etc)
  );
  loader = "${pkgs.stdenv.hostPlatform.libDir}/${builtins.unsafeDiscardStringContext (baseNameOf pkgs.stdenv.cc.bintools.dynamicLinker)}";

  root = pkgs.runCommand "vivarium-root" { } ''
    ${concatStringsSep "\n" etc}
    ${link "run/current-system/sw" system}
    ${link "bin/sh" "${system}/bin/sh"}
    ${link "bin/bash" "${system}/bin/bash"}
    ${link "usr/bin/env" "${system}/bin/env"}
    ${link loader environment.ldso}
    printf '%s\n' root:x:0:0::/root:/bin/bash agent:x:1000:1000::/home/agent:/bin/bash >$out/etc/passwd
    printf '%s\n' root:x:0: agent:x:1000: >$out/etc/group
  '';
in
{
  system.build.vivariumBoot = {
    root = "${root}";
    closure = "${pkgs.closureInfo { rootPaths = [ root ]; }}/store-paths";
  };

  system.build.vivariumImage = pkgs.dockerTools.buildLayeredImage {
    name = "vivarium-${config.networking.hostName}";
    contents = [ root ];
    fakeRootCommands = ''
      mkdir -p home/agent workspace
      mkdir -m 1777 tmp
      chown 1000:1000 home/agent workspace
    '';
    config = {
      Cmd = [ "/bin/bash" ];
      Env = map (name: "${name}=${env.${name}}") (attrNames env);
      User = "agent";
      WorkingDir = "/workspace";
    };
  };
}
