# Stands in for nixpkgs: a module system just large enough for vivarium's modules,
# and a few packages. host.json, which the test writes, says where the host has them.
{
  outputs =
    { self }:
    let
      inherit (builtins)
        attrValues
        concatLists
        concatStringsSep
        head
        isAttrs
        isFunction
        isList
        mapAttrs
        zipAttrsWith
        ;
      host = builtins.fromJSON (builtins.readFile ./host.json);

      build =
        name: attrs: script:
        derivation (
          {
            inherit name;
            inherit (host) system PATH;
            builder = "/bin/sh";
            args = [
              "-ec"
              "${script}\nexit" # Nix kills a builder that has closed its output, as most commands do before they end
            ];
          }
          // attrs
        );
      program = name: path: build name { } "mkdir -p $out/bin; ln -s ${path} $out/bin";
      named = name: build name { } "mkdir -p $out/bin; touch $out/bin/has-${name}";
      loader = if host.arch == "x86_64" then "/lib64/ld-linux-x86-64.so.2" else "/lib/ld-linux-aarch64.so.1";
      writeText = name: text: build name { inherit text; } ''printf %s "$text" > $out'';

      lines = set: concatStringsSep "\n" (attrValues (mapAttrs (k: v: "${k}=${toString v}") set));
      unit =
        service:
        writeText "unit" ''
          [Unit]
          Description=${service.description}
          After=${toString service.after}
          ${lines service.unitConfig}
          [Service]
          ExecStart=/bin/bash -e /etc/vivarium-guest.sh
          ${concatStringsSep "\n" (attrValues (mapAttrs (k: v: "Environment=${k}=${v}") service.environment))}
          ${lines service.serviceConfig}
        '';

      pkgs = {
        inherit writeText;
        runCommand = build;
        closureInfo =
          { rootPaths }:
          build "closure-info" {
            exportReferencesGraph = [ "graph" ] ++ rootPaths;
          } "mkdir $out; grep ^/ graph | sort -u > $out/store-paths";
        standInHypervisor = host.hypervisor;
        stdenv = {
          hostPlatform = {
            qemuArch = host.arch;
            libDir = baseNameOf (dirOf loader);
          };
          cc.bintools.dynamicLinker = loader;
        };
        coreutils = program "coreutils" "/bin/rm";
        qemu_kvm = program "qemu" host.qemu;
        e2fsprogs = program "e2fsprogs" host.mkfs;
        nftables = program "nftables" host.nft;
        nix = build "nix" { } "mkdir -p $out/bin; for name in nix nix-store nix-daemon; do ln -s /usr/lib/nix/nix $out/bin/$name; done";
        hello = build "hello" { } ''
          mkdir -p $out/bin
          printf '#!/bin/sh\necho hello from Nix\n' > $out/bin/hello
          chmod +x $out/bin/hello
        '';
        # build-guest.sh takes these from the host, by their names.
        bubblewrap = named "bubblewrap";
        busybox = named "busybox";
        curl = named "curl";
        git = named "git";
        broken = build "broken" { } "echo this package does not build; exit 1";
        buildGuest =
          config:
          let
            service = config.systemd.services.vivarium-guest;
          in
          build "guest" {
            inherit (host) kernel modules nft;
            inherit (service) script wantedBy;
            inherit (config.boot) kernelModules;
            unit = unit service;
            packages = config.environment.systemPackages;
          } "bash ${./build-guest.sh}";
      };

      # What NixOS's own modules would give a container.
      base =
        { config, ... }:
        {
          system.path = build "system-path" { packages = config.environment.systemPackages; } ''
            mkdir -p $out/bin $out/lib
            for package in $packages; do ln -s $package/bin/* $out/bin; done
            for name in sh bash cat env id; do cp /usr/bin/$name $out/bin; done
            cp -L $(ldd /usr/bin/bash /usr/bin/id | grep -o '=> /[^ ]*' | cut -c4- | sort -u) $out/lib
          '';
          environment.ldso = build "ld.so" { } "cp -L ${loader} $out";
          environment.etc = {
            profile.source = writeText "profile" "the profile";
            "systemd/system".source = writeText "units" "";
          };
        };

      merge =
        values:
        let
          first = head values;
        in
        if builtins.length values == 1 then
          first
        else if isList first then
          concatLists values
        else if isAttrs first then
          zipAttrsWith (_: merge) values
        else
          throw "an option is defined twice";
    in
    {
      lib.nixosSystem =
        { modules }:
        let
          load =
            module:
            if isFunction module then
              load (module { inherit config pkgs; })
            else if isAttrs module then
              [ (removeAttrs module [ "imports" ]) ] ++ concatLists (map load (module.imports or [ ]))
            else
              load (import module);
          config = merge (concatLists (map load (modules ++ [ base ])));
        in
        {
          inherit config pkgs;
        };
    };
}
