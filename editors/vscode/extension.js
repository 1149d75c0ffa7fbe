// Starts `tilec lsp` for .tile files.
const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = (context) => {
  const command = workspace.getConfiguration("tilec").get("path");
  const fileEvents = workspace.createFileSystemWatcher("**/*.tile");
  context.subscriptions.push(fileEvents);
  const options = { documentSelector: [{ language: "tile" }], synchronize: { fileEvents } };
  client = new LanguageClient("tilec", "tilec", { command, args: ["lsp"] }, options);
  return client.start();
};

exports.deactivate = () => client?.stop();
