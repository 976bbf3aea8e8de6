# nix-build -A containerboot    the Python package
# nix-build -A image            an archive for `docker load` or skopeo
# docs/versions.md says what has been tested, and how to choose Tailscale's version.
{
  pkgs ? import <nixpkgs> { },
  commit ? "",
  # Null keeps the version that nixpkgs has. Another one needs both of its hashes.
  tailscaleVersion ? null,
  tailscaleHash ? "",
  tailscaleVendorHash ? "",
}:
let
  inherit (builtins) elemAt filter head match split;
  python = pkgs.python3.pkgs;
  project = (builtins.fromTOML (builtins.readFile ./pyproject.toml)).project;
  version = head (elemAt (split "__version__ = \"([^\"]+)\"" (builtins.readFile ./containerboot/__init__.py)) 1);
  library = requirement: python.${head (match "([a-z0-9-]+).*" requirement)};

  # Its wrapper puts an iptables on PATH, and tailscaled's rules must be in the same backend as ours.
  tailscale = (pkgs.tailscale.override { iptables = pkgs.iptables-legacy; }).overrideAttrs (
    old:
    {
      tags = old.tags ++ [ "ts_kube" "ts_package_container" ];
    }
    // (
      if tailscaleVersion == null then
        { }
      else
        {
          version = tailscaleVersion;
          src = pkgs.fetchFromGitHub {
            owner = "tailscale";
            repo = "tailscale";
            tag = "v${tailscaleVersion}";
            hash = tailscaleHash;
          };
          vendorHash = tailscaleVendorHash;
          ldflags =
            filter (flag: match ".*Stamp=.*" flag == null) old.ldflags
            ++ map (stamp: "-X tailscale.com/version.${stamp}Stamp=${tailscaleVersion}") [ "long" "short" ];
        }
    )
  );

  containerboot = python.buildPythonApplication {
    pname = project.name;
    inherit version;
    pyproject = true;
    src = pkgs.lib.fileset.toSource {
      root = ./.;
      fileset = pkgs.lib.fileset.unions [ ./containerboot ./pyproject.toml ./README.md ];
    };
    postPatch = ''
      substituteInPlace containerboot/__init__.py --replace-fail '__commit__ = ""' '__commit__ = "${commit}"'
    '';
    build-system = [ python.flit-core ];
    dependencies = map library project.dependencies;
    pythonImportsCheck = [ "containerboot.commands.cli" "containerboot.kube.client" "containerboot.run.supervisor" ];
    meta = {
      inherit (project) description;
      mainProgram = "containerboot";
    };
  };

  image = pkgs.dockerTools.buildLayeredImage {
    name = project.name;
    tag = "${version}-tailscale${tailscale.version}";
    contents = [
      (pkgs.buildEnv {
        name = "containerboot-programs";
        pathsToLink = [ "/bin" ];
        paths = [ containerboot tailscale pkgs.iptables-legacy pkgs.nftables (pkgs.lib.lowPrio pkgs.busybox) ];
      })
      pkgs.dockerTools.caCertificates
    ];
    extraCommands = ''
      mkdir -p run tailscale var/lib
      mkdir -m 1777 tmp
      ln -s /run var/run
      install -m 755 ${./run.sh} tailscale/run.sh
    '';
    config = {
      Entrypoint = [ "/bin/containerboot" ];
      Env = [ "PATH=/bin" "SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt" ];
      Labels = {
        "org.opencontainers.image.title" = project.name;
        "org.opencontainers.image.version" = version;
        "org.opencontainers.image.revision" = commit;
        "containerboot.tailscale.version" = "v${tailscale.version}";
      };
    };
  };
in
{
  inherit containerboot image tailscale;
}
