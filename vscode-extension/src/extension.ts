import * as vscode from "vscode";

import { Attach, currentFileConfiguration, DEBUG_TYPE, LaunchResolver, pickArguments, ResolvedLaunch } from "./configuration";
import { LanguageServer } from "./languageServer";
import { registerModelView } from "./modelView";
import { registerProblems } from "./problems";
import { registerRecordings } from "./recordings";
import { registerViewer } from "./viewer/commands";

let languageServer: LanguageServer | undefined;

export function activate(context: vscode.ExtensionContext): void {
  const server = context.asAbsolutePath("bundled/serve.py");
  languageServer = new LanguageServer(server);
  context.subscriptions.push(
    ...registerViewer(context),
    ...registerModelView(context.extensionUri),
    ...registerProblems(),
    registerRecordings(),
    vscode.commands.registerCommand("tf-dap.pickArgs", () => pickArguments(context.workspaceState)),
    vscode.debug.registerDebugConfigurationProvider(DEBUG_TYPE, new LaunchResolver(server)),
    vscode.debug.registerDebugConfigurationProvider(
      DEBUG_TYPE,
      { provideDebugConfigurations: () => [currentFileConfiguration()] },
      vscode.DebugConfigurationProviderTriggerKind.Dynamic,
    ),
    vscode.debug.registerDebugAdapterDescriptorFactory(DEBUG_TYPE, {
      createDebugAdapterDescriptor(session) {
        if (session.configuration.request === "attach") {
          const { host, port } = (session.configuration as Attach).connect;
          return new vscode.DebugAdapterServer(Number(port), host ?? "127.0.0.1");
        }
        const [executable, ...options] = (session.configuration as ResolvedLaunch).python;
        return new vscode.DebugAdapterExecutable(executable, [...options, server]);
      },
    }),
  );
}

export async function deactivate(): Promise<void> {
  await languageServer?.stop();
}
